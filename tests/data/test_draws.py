"""The streams of a seed, and the evaluators that a run may have."""

import copy
import itertools
import sys

import chex
import numpy as np
import pytest
from ml_collections import ConfigDict

from emergent_icl.data import pipeline
from emergent_icl.data.memo import Memo
from emergent_icl.errors import UserError
from emergent_icl.tasks import Batch, draws
from tests.helpers import setup, tiny


def evaluators(changes):
    return [exam.name for exam in setup(tiny(changes)).exams]


def test_no_evaluator_shares_a_random_stream_with_training_or_another(monkeypatch):
    task, openings = setup(tiny()).model.task, []

    def sample(rng, name, count):
        if count > 1:  # One is drawn to see how large they are.
            openings.append(rng.random())
        return Batch(x=np.zeros(count))

    monkeypatch.setattr(task, "sample", sample)
    monkeypatch.setattr(task, "require_evaluator", lambda name: None)
    for index in range(500):
        draws.training_block(task, index)
    for name in ("icl", "iwl", "flip", ""):  # The checksum of "" is 0, as is the first block's.
        draws.first(task, name, 2)
    assert len(set(openings)) == len(openings) == 504


def test_a_short_run_never_imports_tensorflow(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    monkeypatch.setattr(pipeline, "tensorflow", pytest.fail)
    assert list(itertools.islice(pipeline.prefetched(np.int32, 3), 500)) == list(range(3, 503))


def test_tf_data_gives_the_blocks_in_order_and_a_samplers_error_as_it_is():
    task = setup(tiny()).model.task

    def sample(index):
        if index == 9:
            raise UserError("the tenth")
        return draws.training_block(task, index)

    pipeline.tensorflow()  # So that tf.data takes over after a block or two.
    blocks = pipeline.prefetched(sample, 1)
    for index in range(1, 9):
        chex.assert_trees_all_equal(next(blocks), sample(index))
    with pytest.raises(UserError, match="the tenth"):
        next(blocks)


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({}, "icl iwl iwl_common iwl_rare flip"),
        ({"data.common_classes": 30}, "icl iwl iwl_common flip"),
        ({"data.p_relabel": 1.0}, "icl"),
        ({"data.mix": (("icl", "trained", 1.0),)}, "icl"),
        ({"data.p_relabel": 1.0, "init_from": "a", "init_modules": ("encoder",)}, "icl"),
        ({"data.random_rare": True}, "icl iwl_common"),
        ({"data.p_bursty": 1.0, "data.bursty_pool": "rare"}, "icl iwl_rare"),
        (
            {"data.p_relabel": 1.0, "stages": ((2, "data.p_relabel", 0.5),)},
            "icl iwl iwl_common iwl_rare flip",
        ),
    ],
)
def test_an_evaluator_with_too_few_or_untaught_classes_gives_no_number(changes, kept):
    names = ("icl", "iwl", "iwl_common", "iwl_rare", "flip")
    assert evaluators(changes | {"evaluators": names}) == kept.split()


def test_untrained_synonyms_are_refused():
    symbols = {"data.source": "symbols", "data.augment": False}
    with pytest.raises(UserError, match="Evaluator icl cannot be solved"):
        evaluators(symbols)
    assert evaluators(symbols | {"data.exemplars": 1}) == ["icl", "iwl"]
    assert evaluators(symbols | {"evaluators": ("icl_trained",)}) == ["icl_trained"]


@pytest.mark.parametrize("look", [lambda data: data, copy.deepcopy, ConfigDict, ConfigDict.to_dict])
def test_loaded_data_is_reused_only_if_all_that_its_source_read_is_the_same(look):
    memo = Memo()

    def source(data):
        return [look(data)["image_size"]]

    first = memo.get(source, tiny().data)
    assert memo.get(source, tiny({"data.image_size": 12}).data) == [12]
    assert memo.get(source, tiny().data) is first


@pytest.mark.parametrize("key", ["seed", "init_seed", "train_seed", "eval_seed"])
def test_each_seed_moves_its_own_part_and_seed_moves_all(key):
    def parts(changes):
        made = setup(tiny(changes))
        return {
            "init_seed": made.stage(1).initial_state().weights.params["labels"]["embedding"],
            "train_seed": draws.training_block(made.model.task, 0).classes,
            "eval_seed": made.exams[0].batch.classes,
        }

    usual, moved, all_moved = parts({}), parts({key: 1}), parts({"seed": 1})
    for name in usual:
        expected = all_moved if key in ("seed", name) else usual
        assert np.array_equal(moved[name], expected[name])
        assert not np.array_equal(usual[name], all_moved[name])
