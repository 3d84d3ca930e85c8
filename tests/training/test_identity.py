"""What counts as the same run, and which settings a run reads."""

import json
import shutil
import sys

import numpy as np
import pytest

import emergent_icl
from emergent_icl import UserError
from emergent_icl.analysis.report import studies, verdicts
from emergent_icl.data import kinds
from emergent_icl.training import configs, sweeps
from emergent_icl.training.sweeping import planning
from tests import helpers
from tests.helpers import tiny, train
from tests.tokens import common

SHORT = {"steps": 2, "evaluators": ("iwl",)}


def test_runs_from_other_first_weights_are_not_seeds_of_one_point(tiny_run, tmp_path):
    parent = shutil.copytree(tiny_run, tmp_path / "parent")
    for seed in range(3):
        if seed == 2:
            (parent / "checkpoints/6.npz").unlink()
        train(tiny(SHORT | {"init_from": parent, "seed": seed}), tmp_path / f"runs/{seed}")
    points = emergent_icl.table(tmp_path / "runs").sort_values("seed")["point"].tolist()
    assert points[0] == points[1] != points[2] and "first weights" in points[2]


def test_a_tie_to_the_seed_holds_under_seeds_and_its_runs_are_one_point(tmp_path):
    (tmp_path / "tied.py").write_text(
        f"import emergent_icl\ndef get_config():\n"
        f"    config = emergent_icl.get_config('quick', {helpers.TINY | SHORT!r})\n"
        "    config.data.split_seed = config.get_ref('seed') + 10\n    return config"
    )
    flags = [f"--config={tmp_path}/tied.py", "--grid=data.p_bursty=0", f"--workdir={tmp_path}/s"]
    for more in ("--seeds=2", "--config.seed=2"):
        assert helpers.call("sweep", *flags, "--parallel=1", "--seeds=1", more) == 0
    saved = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("config.json"))]
    assert [(c["seed"], c["data"]["split_seed"]) for c in saved] == [(0, 10), (1, 11), (2, 12)]
    ((pool,),) = (study.pools for study in studies.collect(tmp_path / "s"))
    assert len(pool.runs) == 3 and not pool.variant


def test_sweeps_share_a_folder_only_for_the_same_run():
    def home(name, changes):
        return (
            planning.plan(name, sweeps.grid({"data.p_bursty": [0.5]}), tiny(changes), 1)
            .members[0]
            .point_folder
        )

    assert home("a", {}) == home("b", {"steps": 8}) != home("b", {"data.noise": 0.1})


def test_a_shipped_claim_is_judged_only_at_its_settings():
    def departures(changes):
        config = emergent_icl.get_config(helpers.ROOT / "configs/recall.py", changes)
        return planning.plan("recall", sweeps.SWEEPS["recall"], config, 1).sweep.departures

    assert departures({"seed": 3, "checkpoint_every": 7}) == []
    assert departures({"data.pairs": 1}) == ["data.pairs=1"]


def test_numpy_numbers_may_describe_a_sweep(tmp_path):
    check = sweeps.Check("iwl", np.float32(0.5), "0.5")
    published = {"0.5": {"iwl": np.float32(0.25)}}
    sweeps.SWEEPS["own"] = sweeps.grid(
        {"data.p_bursty": np.array([0.5])}, published=published, checks=[check]
    )
    flags = [*helpers.flags(SHORT), "--sweep=own", "--seeds=1", f"--workdir={tmp_path}"]
    assert helpers.call("sweep", *flags) == 0
    (study,) = studies.collect(tmp_path)
    assert study.published(study.pools[0], "iwl/accuracy") == 0.25 and verdicts.comparisons(study)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.core": "gru", "model.heads": 2}, "model.core=transformer or state_space"),
        ({"model.core": "lstm", "model.positions": "rotary"}, "it needs model.core=transformer"),
        ({"model.core": "state_space", "model.attention": "linear"}, "model.core=transformer"),
        ({"model.positions": "learned", "model.timescale": 9.0}, "sinusoidal or rotary"),
        ({"optimizer.decay_modules": ("mlp",)}, "optimizer.weight_decay above 0"),
        ({"optimizer.name": "sgd", "optimizer.betas": (0.5, 0.5)}, "optimizer.name=adam or"),
        ({"optimizer.decay_steps": 999}, "optimizer.schedule=cosine or"),
        ({"data.p_bursty": 0.0, "data.burst_pattern": (2, 2)}, "bursty sequences"),
        ({"data.p_bursty": 1.0, "data.non_bursty_pool": "rare"}, "data.p_bursty below 1"),
        ({"data.p_bursty": 0.5, "data.mix": (("iwl", "rare", 1),)}, "that data.mix leaves"),
        ({"data.source": "gaussian", "data.image_size": 33}, "data.source=omniglot or"),
        ({"data.epsilon": 0.5}, "data.source=gaussian"),
        ({"data.protocol": "authors", "data.split_seed": 1}, "data.protocol=shuffled"),
        ({"init_step": 3}, "it needs init_from"),
        ({"stages": ((5, "data.chains", 2),)}, "task=markov"),
        ({"model.core": "gru"}, ""),  # The recipe's heads are not the user's doing.
        ({"data.p_bursty": 0.0, "data.burst_pattern": (2,), "evaluators": ("bursty",)}, ""),
        ({"optimizer.decay_modules": ("mlp",), "stages": ((5, "optimizer.weight_decay", 1),)}, ""),
    ],
)
def test_a_setting_that_nothing_reads_is_refused(changes, message):
    config = emergent_icl.get_config("quick", changes)
    if not message:
        configs.require_read([config])
        return
    with pytest.raises(UserError, match=f"does nothing.*{message}"):
        configs.require_read([config])


def test_a_shipped_config_stands_alone():
    script = "from emergent_icl.configs import paper; print(len(paper.get_config().to_json()))"
    output, _ = helpers.finish(helpers.spawn(script, command=[sys.executable, "-c"]))
    assert int(output) == len(emergent_icl.get_config("paper").to_json())


@pytest.mark.parametrize("name", ["quick", "markov", "recall", "text", "regression"])
def test_the_seeds_of_every_task_have_the_same_code(name, tmp_path):
    (tmp_path / "text.txt").write_text(common.prose())
    own = {
        "quick": helpers.TINY,
        "text": {"data.path": tmp_path / "text.txt", "data.length": 16, "data.common_classes": 9},
    }
    changes = {"model.layers": 1, "eval_sequences": 4, **own.get(name, {})}
    seeds = [emergent_icl.get_config(name, changes | {"seed": seed}) for seed in (0, 1)]
    first, second = (helpers.setup(config).checks.behaviour() for config in seeds)
    assert first == second


def test_seeds_that_an_earlier_release_kept_apart_are_pooled(tmp_path):
    for seed in (1, 2):
        run = shutil.copytree(helpers.ROOT / "tests/fixtures/format3", tmp_path / str(seed))
        record, config = (json.loads((run / f"{n}.json").read_text()) for n in ("run", "config"))
        record["computation"]["digests"]["training step"] = str(seed)
        (run / "run.json").write_text(json.dumps(record))
        (run / "config.json").write_text(json.dumps(config | {"seed": seed, "task": "markov"}))
    table = emergent_icl.table(tmp_path)
    assert table["seed"].nunique() == 2 and table["point"].nunique() == 1


def test_a_kind_that_cannot_be_repeated_is_refused(tmp_path):
    def wild(rng, task, pool, count):
        return kinds.iwl(np.random.default_rng(), task, pool, count)

    kinds.KINDS["wild"] = kinds.Kind(wild)
    for changes in ({"evaluators": ("wild",)}, {"data.mix": (("wild", "trained", 0.5),)}):
        with pytest.raises(UserError, match="changes from one call to the next"):
            train(tiny(changes), tmp_path)
