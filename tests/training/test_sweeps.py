import json

import numpy as np
import pytest
from PIL import Image

import emergent_icl
from emergent_icl import settings
from emergent_icl.data.bank import Bank
from emergent_icl.data.dataset import Dataset
from emergent_icl.data.readers import pictures
from emergent_icl.tasks import draws
from emergent_icl.tasks.pairs.task import Pairs
from emergent_icl.training import sweeps
from emergent_icl.training.sweeping import planning, scheduler
from tests import helpers

OWN = """
from emergent_icl.data import bank, sources
from emergent_icl.training import sweeps
from emergent_icl.training.sweeping import planning
import os, emergent_icl, numpy as np

sweeps.SWEEPS["rates"] = sweeps.grid({"optimizer.learning_rate": [1e30, 2e-3, 3e-3, 1e-3]})


def crash(row, experiment):
    if experiment.config.optimizer.learning_rate in (2e-3, 3e-3):
        os._exit(9)


def get_config():
    sources.SOURCES["eye"] = lambda data: bank.Bank.of(np.eye(60)[:, None])
    emergent_icl.CALLBACKS["crash"] = crash
    return emergent_icl.get_config("quick")
"""


def plans(recipe, seeds=1):
    config = emergent_icl.get_config(recipe)
    named = sweeps.named(["all"], config)
    return {name: planning.plan(name, sweep, config, seeds) for name, sweep in named.items()}


def values(plan, key):
    return [member.config.data[key] for member in plan.members]


def test_small_has_the_noise_that_the_papers_pictures_keep_when_shrunk():
    paper, small = (plans(recipe)["variation"] for recipe in ("paper", "small"))
    white = np.random.default_rng(0).normal(size=(40, 105, 105)).astype(np.float32)
    side = small.members[0].config.data.image_size
    left = np.std([pictures.resize(Image.fromarray(noise), side) for noise in white])
    expected = left * np.array(values(paper, "noise"))
    np.testing.assert_allclose(values(small, "noise"), expected, rtol=0.02)


def test_the_papers_sweeps():
    paper = plans("paper")
    assert values(paper["burstiness"], "p_bursty") == [0, 0.5, 0.9, 1]
    assert values(paper["classes"], "num_classes") == [100, 1613, 12_800]
    assert values(paper["classes"], "holdout_classes") == [10, 10, 80]
    assert values(paper["polysemy"], "labels_per_class") == [1, 2, 5, 10]
    assert values(paper["variation"], "noise") == [0, 0.1, 0.5, 0] * 3
    assert values(paper["variation"], "exemplars") == [1, 1, 1, 0] * 3
    assert values(paper["variation"], "p_bursty")[::4] == [0.9, 0.5, 1]
    assert values(paper["zipf"], "zipf_exponent") == [0, 0.5, 1, 1.5, 2, 3]
    assert set(values(paper["zipf"], "num_classes")) == {12_800}
    search = [member.config for member in paper["architecture"].members]
    rates = np.log10([config.optimizer.learning_rate for config in search])
    assert len(search) == 90 and -5 <= rates.min() < -4 and -2 < rates.max() <= -1
    assert all(1 <= config.optimizer.warmup_steps <= 10_000 for config in search)
    # The paper's own config stands in four sweeps. Two more of burstiness's points, and 12,800
    # uniform classes, stand in two.
    assert len(scheduler.members_of(list(paper.values()))) == 4 + 3 + 4 + 12 + 6 + 90 - 3 - 2 - 1
    for plan in paper.values():
        assert plan.sweep.published.keys() == {p.group or p.label for p in plan.sweep.points}
    small = plans("small", seeds=3)
    assert values(small["variation"], "p_bursty") == [0.9] * 12 + [0.5] * 4 + [1] * 4
    assert len(scheduler.members_of(list(small.values()))) == 3 * (4 + 2 + 3 + 3 + 5 + 6) + 6
    own = emergent_icl.get_config("small").optimizer
    for name, plan in small.items():
        settled = [member.config.optimizer == own for member in plan.members]
        assert all(settled) or (name == "architecture" and sum(settled) == 3 * 3)
    for plan in (*paper.values(), *small.values()):
        assert {member.config.data.protocol for member in plan.members} == {"authors"}
        assert not plan.sweep.departures
        assert not any("icl" in values for values in plan.sweep.published.values())
    assert not any(plan.sweep.published for plan in plans("quick").values())
    markov = emergent_icl.get_config("markov")
    assert list(sweeps.named(["transience"], markov)) == ["transience"]
    with pytest.raises(emergent_icl.UserError, match="paper, small, quick, not markov"):
        sweeps.named(["zipf"], markov)


@pytest.mark.parametrize("recipe", ["quick", "small", "paper"])
def test_every_shipped_point_can_run_on_omniglot(recipe):
    blank = Bank.of(np.zeros((1623, 20, 1, 1, 1), np.uint8))
    for member in scheduler.members_of(list(plans(recipe).values())):
        config = settings.changed(member.config, {"batch_size": 1, "data.protocol": "shuffled"})
        task = Pairs(config)
        task.dataset = Dataset.of(blank, config.data)
        draws.training_block(task, 0)
        assert {"icl", "iwl"} <= {exam.name for exam in draws.exams(task, 2)}


def test_shards_cover_every_run_once():
    every = list(plans("quick", seeds=3).values())
    shards = [
        [member.folder for member in scheduler.members_of(every, (index, 4))] for index in range(4)
    ]
    assert sorted(np.concatenate(shards)) == sorted(
        member.folder for member in scheduler.members_of(every)
    )


def test_a_grid_lists_runs_resumes_and_refuses_other_settings(tiny_run, tmp_path, capsys):
    def states(*flags, status=0):
        grid = ["--grid=data.p_bursty=0.9,0", "--seeds=1", f"--workdir={tmp_path}/s"]
        assert helpers.call("sweep", *helpers.flags(), *grid, *flags) == status
        return [line.split()[0] for line in capsys.readouterr().out.splitlines()]

    assert states("--list") == ["new", "new"] and not (tmp_path / "s").exists()
    assert states("--shard=0/2") == ["finished"]
    (first,) = tmp_path.glob("s/runs/*/seed0")
    helpers.assert_same_run(first, tiny_run)
    written = (first / "metrics.jsonl").stat().st_mtime_ns
    assert states("--list") == ["finished", "new"]
    assert states() == ["finished", "finished"]
    assert (first / "metrics.jsonl").stat().st_mtime_ns == written
    assert states("--list", "--config.steps=8") == ["started", "started"]
    manifest = (tmp_path / "s/sweeps/p_bursty.json").read_bytes()
    for refused in ("--config.model.width=16", "--config.steps=3", "--sweep=zipf"):
        states(refused, status=2)
    states("--list", "--grid=model.core=gru,foo", status=2)
    assert (tmp_path / "s/sweeps/p_bursty.json").read_bytes() == manifest


def test_parallel_workers_run_a_users_sweep_past_runs_that_diverge_or_crash(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    own = helpers.flags({"data.source": "eye", "data.augment": False, "data.exemplars": 0})
    how = ["--config=own.py", "--sweep=rates", "--seeds=1", "--parallel=2", "--workdir=s"]
    _, errors = helpers.finish(
        helpers.spawn("sweep", *own, *how, helpers.UNCHECKED, cwd=tmp_path), 1
    )
    outcomes = ("diverged", "ended with status 9", "finished")
    assert [errors.count(outcome) for outcome in outcomes] == [1, 2, 1]
    manifest = json.loads((tmp_path / "s/sweeps/rates.json").read_text())
    assert [point["label"] for point in manifest["points"]] == ["1e+30", "0.002", "0.003", "0.001"]


def test_a_users_setting_outranks_a_sweeps_base():
    config = emergent_icl.get_config("quick", {"data.num_classes": 800})
    plan = planning.plan("b", sweeps.named(["burstiness"], config)["burstiness"], config, 1)
    assert set(values(plan, "num_classes")) == {800}


def test_seeds_that_would_be_one_run_are_refused():
    config, grid = (
        helpers.tiny({"init_seed": 1, "train_seed": 2}),
        sweeps.grid({"data.p_bursty": [0.0]}),
    )
    assert len(planning.plan("pinned", grid, config, 1).members) == 1
    with pytest.raises(emergent_icl.UserError, match="would be one run"):
        planning.plan("pinned", grid, config, 2)


def test_a_whole_warm_start_with_one_train_seed_is_one_run(tiny_run):
    grid = sweeps.grid({"data.p_bursty": [0.0]})
    whole = {"init_from": str(tiny_run), "train_seed": 2}
    with pytest.raises(emergent_icl.UserError, match="every weight from init_from"):
        planning.plan("warm", grid, helpers.tiny(whole), 2)
    for change in ({"train_seed": -1}, {"init_modules": ("encoder",)}):
        assert len(planning.plan("warm", grid, helpers.tiny(whole | change), 2).members) == 2
