"""However a run is stopped, killed, extended or staged, it gives the rows of an unbroken one."""

import contextlib
import os
import shutil
import signal

import jax
import numpy as np
import pytest

import emergent_icl
from emergent_icl import UserError, settings
from emergent_icl.errors import Stopped
from emergent_icl.runs import checkpoints
from emergent_icl.storage import files
from emergent_icl.training import evaluation, signals, timetable
from emergent_icl.training.devices import Devices
from emergent_icl.training.setup import Resources
from emergent_icl.training.sweeping import workers
from tests import helpers
from tests.helpers import tiny, train

STAGES = ((4, "data.p_bursty", 0.5), (9, "optimizer.name", "lion"))
RUN = {"steps": 14, "eval_every": 5, "checkpoint_every": 3, "model.layers": 1}
RUN |= {"eval_initial": True, "eval_per_decade": 2, "interventions": ("shake",), "stages": STAGES}
# Where a mishap strikes, and whether it lets the run save.
MISHAPS = [
    (timetable.Timetable, "next_stop", "signal"),
    (evaluation.Scorer, "start", "signal"),
    (checkpoints, "save", "signal"),
    (evaluation.Scorer, "start", "kill"),
    (checkpoints, "save", "kill"),
    (files, "append", "kill"),
    (checkpoints, "prune", "kill"),
]


class Killed(BaseException):
    pass


def shake(params, step, key):
    table = params["labels"]["embedding"]
    noise = 0.1 * (step % 3 == 0) * jax.random.normal(key, table.shape)
    return {**params, "labels": {"embedding": table + noise}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(emergent_icl.INTERVENTIONS, "shake", shake)
        return train(tiny(RUN), tmp_path_factory.mktemp("unbroken"))


def strike(patch, owner, name, how, calls):
    function, left = getattr(owner, name), iter(range(calls))

    def unlucky(*arguments):
        if next(left, None) is None:
            if how == "kill":
                raise Killed
            os.kill(os.getpid(), signal.SIGTERM)
        return function(*arguments)

    patch.setattr(owner, name, unlucky)


def test_any_series_of_mishaps_and_extensions(unbroken, tmp_path):
    emergent_icl.INTERVENTIONS["shake"] = shake
    rng = np.random.default_rng(1)
    ends = [*sorted(rng.choice(np.arange(2, 14), 2, replace=False).tolist()), 14]
    for end in ends:
        stages = tuple(stage for stage in STAGES if stage[0] < end)
        experiment = emergent_icl.Experiment(tiny(RUN | {"steps": end, "stages": stages}), tmp_path)
        for index in rng.permutation(len(MISHAPS)):
            with pytest.MonkeyPatch.context() as patch:
                strike(patch, *MISHAPS[index], calls=rng.integers(2))
                try:
                    experiment.run(experiment.blocks)
                except (Stopped, Killed):
                    continue
        experiment.run(experiment.blocks)
    due = [row["step"] for row in unbroken.metrics]
    assert due == [0, 1, 3, 5, 10, 14]
    rows = helpers.metrics(tmp_path)
    assert [row for row in rows if row["step"] in due] == unbroken.metrics
    assert [row["step"] for row in rows] == sorted({*due, *ends})
    np.testing.assert_equal(helpers.saved(tmp_path), helpers.saved(unbroken.directory.path))


def test_any_series_of_mishaps_and_extensions_in_changing_stacks(unbroken, tmp_path):
    emergent_icl.INTERVENTIONS["shake"] = shake
    rng = np.random.default_rng(0)
    worker = workers.Local(Resources(Devices.each()[0]))
    outcomes = {}

    def train_stack(names, end):
        stages = tuple(stage for stage in STAGES if stage[0] < end)
        values = settings.flatten(tiny(RUN | {"steps": end, "stages": stages}))
        jobs = [workers.Job(str(tmp_path / name), values) for name in names]
        with signals.deferred() as request:
            worker.train(jobs, True, outcomes.__setitem__)
            request.signal_number = 0

    for end in (int(rng.integers(5, 9)), 14):
        for index in rng.permutation(len(MISHAPS))[:3]:
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
                strike(patch, *MISHAPS[index], calls=rng.integers(4))
                train_stack(rng.permutation(["a", "b", "c"])[:2], end)
        train_stack("abc", end)
    assert set(outcomes.values()) == {"finished"}
    due = [row["step"] for row in unbroken.metrics]
    for name in "abc":
        rows = [row for row in helpers.metrics(tmp_path / name) if row["step"] in due]
        assert rows == [pytest.approx(row, rel=1e-3) for row in unbroken.metrics]


def test_step_0_has_the_initial_weights_scores_and_no_training_loss(unbroken):
    emergent_icl.INTERVENTIONS["shake"] = shake
    first = unbroken.metrics[0]
    assert "train/loss" not in first
    assert emergent_icl.load(unbroken.directory.path, 0).evaluate() == first


def test_checkpoints_on_a_logarithmic_scale(tmp_path):
    train(tiny({"steps": 12, "checkpoint_every": 99, "checkpoint_per_decade": 3}), tmp_path)
    assert emergent_icl.load(tmp_path).steps == [1, 2, 5, 10, 12]


def test_a_callback_may_not_change_the_weights(tmp_path):
    def shrink(row, experiment):
        experiment.state.weights.params["labels"]["embedding"] *= 0.1

    with pytest.raises(UserError, match="emergent_icl.INTERVENTIONS"):
        emergent_icl.Experiment(tiny(), tmp_path, False, [shrink]).run()


def test_a_run_without_checkpoints_has_no_weights_to_evaluate(tiny_run, tmp_path):
    copy = shutil.copytree(
        tiny_run, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints")
    )
    with pytest.raises(UserError, match="has no weights"):
        train(tiny(), copy).evaluate()


def test_a_stage_that_lies_ahead_is_mentioned(tiny_run, tmp_path, capsys):
    copy = shutil.copytree(tiny_run, tmp_path / "copy")
    emergent_icl.Experiment(tiny({"stages": ((6, "data.noise", 0.1),)}), copy).run()
    assert "The stage at step 6 has not begun" in capsys.readouterr().err
