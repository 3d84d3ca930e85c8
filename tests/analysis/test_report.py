"""The report's files, and `table`."""

import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import emergent_icl
from emergent_icl import settings
from emergent_icl.analysis import demo
from emergent_icl.analysis.report import (
    figures,
    frequencies,
    outcomes,
    page,
    studies,
    tables,
    verdicts,
)
from emergent_icl.runs import measurements
from emergent_icl.storage import files
from emergent_icl.training import sweeps
from emergent_icl.training.sweeps import Check, Point, Sweep
from tests import helpers
from tests.analysis import invented

OLD_SWEEP = helpers.ROOT / "tests/fixtures/sweep1"


def test_a_report_of_an_unfinished_sweep(tmp_path, capsys):
    fading = [0.5, 0.7, 0.8, 0.95, 0.9, 0.8, 0.7, 0.7, 0.6, 0.5]
    label = "=1+1 <script>$\\x$"
    sweep = Sweep(
        [Point(label, {"data.zipf_exponent": 1.0}), Point("low", {})],
        checks=[Check("icl", label, "low")],
    )
    invented.sweep(tmp_path, sweep, [fading, [0.5, 0.9], "diverged", 0.5, 0.5, None])
    for stray in ("notes.txt", "list.json", ".DS_Store"):
        (tmp_path / "sweeps" / stray).write_text("[1]")
    (tmp_path / "text.txt").write_text("the cat and the hat")
    assert helpers.call("report", f"--workdir={tmp_path}", f"--corpus={tmp_path}/text.txt") == 0
    assert "s: inconclusive (1 diverged, 3 finished, 1 new, 1 started)" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "report/runs.csv")
    numbers = ["final", "window_mean", "peak", "peak_step", "emergence_step"]
    expected = [
        [0.5, 0.55, 0.95, 4, 3],
        [np.nan, np.nan, 0.9, 2, 2],
        [np.nan] * 5,
        [0.5, 0.5, 0.5, 1, np.nan],
    ]
    np.testing.assert_allclose(table[numbers][:4], expected)
    assert table["point"][0] == f"'{label}"
    assert table["data.zipf_exponent"].tolist() == [1, 1, 1, 0, 0, 0]
    page = (tmp_path / "report/index.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="([^#]{5})', page) == ["data:"] * 5
    for name in ("s", "s.aligned", "s.marginals", "corpus.words"):
        assert (tmp_path / f"report/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_report_of_one_run(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    assert helpers.call("report", f"--workdir={run}") == 0
    table = pd.read_csv(run / "report/runs.csv").set_index("evaluator")
    assert table["final"]["iwl"] == helpers.metrics(run)[-1]["iwl/accuracy"]
    assert table["chance"].to_dict() == pytest.approx({"icl": 1 / 2, "iwl": 1 / 32})


def test_a_sweep_of_the_first_release_reports_and_tables(tmp_path):
    root = shutil.copytree(OLD_SWEEP, tmp_path / os.fsdecode(b"old[1]\xff"))
    assert "p_bursty: no claim (4 finished)" in page.write(root).encode().decode()
    runs = pd.read_csv(root / "report/runs.csv").query("evaluator == 'icl'")
    columns = ["data.p_bursty", "seed", "chance", "copied_queries"]
    assert runs[columns].to_numpy().tolist() == [[p, s, 0.5, 1] for p in (0.9, 0) for s in (0, 1)]
    assert "100% copies" in (root / "report/index.html").read_text()
    frame = emergent_icl.table(root).set_index(["data.p_bursty", "seed", "step"])
    assert len(frame) == 12 and set(frame["icl/copied_queries"]) == {1}
    assert frame["icl/loss"][0.9, 0, 2] == 4.325129616260528
    curves = pd.read_csv(root / "report/curves.csv").query("metric == 'icl/loss'")
    np.testing.assert_allclose(sorted(curves["value"]), sorted(frame["icl/loss"]), rtol=1e-12)


def test_a_users_own_names_reach_the_report_without_their_plugin(tmp_path):
    emergent_icl.declare("data.lies", 0.0, "Share of wrong labels")
    check = Check("liar/doubt", "0.5", "0", reaches=0.5)
    sweep = sweeps.grid({"data.lies": (0.5, 0.0)}, checks=[check])

    def curves(config):
        start = 7 if config.data.lies else 1
        doubt = [float(step > start) for step in range(1, 11)]
        sometimes = [None, 0.7] * 5
        return {"liar/accuracy": sometimes, "liar/doubt": doubt, "liar/copied_queries": 0.25}

    record = {"settings": {"data.lies": {"default": 0.0, "help": "Share of wrong labels"}}}
    invented.sweep(tmp_path, sweep, curves, records=dict.fromkeys(range(6), record))
    del settings.SETTINGS["data.lies"]
    printed = page.write(tmp_path)
    assert "steps until liar/doubt rises to 0.5: 0.5 (8; 8; 8; 25% copies)" in printed
    assert "Share of wrong labels" in (tmp_path / "report/index.html").read_text()
    (line,) = pd.read_csv(tmp_path / "report/verdicts.csv").itertuples()
    numbers = (line.higher_mean, line.lower_mean, line.ratio, line.higher_copied_queries)
    assert numbers == pytest.approx((7.5, 1.5, 5, 0.25))
    runs = pd.read_csv(tmp_path / "report/runs.csv")
    assert runs[["evaluator", "window_mean", "data.lies"]][:2].to_numpy().tolist() == [
        ["liar/doubt", 1, 0.5],
        ["liar", 0.7, 0.5],
    ]


def test_marginals_leave_out_a_kind_of_the_users(tmp_path):
    config = helpers.tiny(
        {"steps": 10, "data.zipf_exponent": 1.0, "data.mix": (("own", "trained", 1),)}
    )
    invented.run(tmp_path / "run", config, 0.5)
    assert frequencies.plot_marginals(studies.collect(tmp_path)[0]) is None


def test_marginals_need_a_run_that_has_classes(tmp_path):
    config = helpers.tiny({"steps": 10, "data.zipf_exponent": 1.0})
    invented.run(tmp_path / "run", config, 0.5, data={"fingerprint": "f"})
    assert frequencies.plot_marginals(studies.collect(tmp_path)[0]) is None


@pytest.mark.parametrize("abandoned", [[], [0.5, 0.6], "diverged"])
@pytest.mark.parametrize("name", ["a", "z"])
def test_an_abandoned_run_does_not_hide_a_finished_one(tmp_path, name, abandoned):
    invented.run(tmp_path / name, invented.config(), abandoned)
    invented.run(tmp_path / "finished", invented.config(), 0.9)
    assert [run.folder for run in studies.collect(tmp_path)[0].runs] == ["finished"]
    assert emergent_icl.table(tmp_path)["icl/accuracy"].tolist() == [0.9] * 10


def test_every_metric_has_a_time_of_emergence_or_a_reason(tmp_path):
    curves = {
        "fresh/loss": [4, 4, 4, 3.9, 3.5, 2, 1, 1.1, 1, 1],
        "fresh/gain": [0, 0, 0.9, 1, 1, 1, 1, 1, 1, 1],
        "fresh/noise": np.random.default_rng(0).normal(size=10).tolist(),
        "fresh/query_loss": list(range(10)),
        "icl/accuracy": 0.7,
        "fresh/early": [0.5, 0.5, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1, 0.1, 0.1],
        "fresh/unknown": [0.5, 0.5, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1, 0.1, 0.1],
    }
    starts = {"loss": 4, "gain": 0, "noise": 0, "query_loss": 0, "early": 4}
    untrained = {f"fresh/{name}": value for name, value in starts.items()}
    data = {"fingerprint": "f", "source": "markov"}
    invented.run(tmp_path / "a", invented.config(), curves, data=data, untrained=untrained)
    invented.run(tmp_path / "b", invented.config({"seed": 1}), {"fresh/loss": [4, 1]}, data=data)
    (study,) = studies.collect(tmp_path)
    lines = pd.DataFrame(tables.run_lines(study, ())).fillna(-1)
    assert set(lines["data"]) == {"markov #f"}
    assert lines[["emergence_step", "emergence"]].to_numpy().tolist() == [
        [6, "halfway from first to best"],
        [3, "halfway from first to best"],
        [-1, "no clear gain"],
        [-1, "no clear gain"],
        [-1, "not halfway from chance to 1"],
        [1, "halfway from first to best"],
        [-1, "not measured at step 0"],
        [-1, "the run has not finished"],
    ]


def test_a_claim_is_judged_only_at_its_settings(tmp_path):
    claim = {"checks": [Check("icl", "4", 0.8)], "published": {"4": {"icl": 0.987}}}
    claim |= {"source": "Someone", "recipe": "quick", "base": helpers.TINY | {"steps": 10}}
    sweep = Sweep([Point("4", {})], **claim)
    study = invented.sweep(tmp_path, sweep, [0.9] * 5, {"data.noise": 0.1}, seeds=5)
    said = "Departs from quick in data.noise=0.1"
    first, second, third, _ = page.write(tmp_path).splitlines()
    assert (first, second) == ("s: not judged (5 finished)", f"  {said}") and "holds" in third
    text = re.sub('"data:.*"', "", (tmp_path / "report/index.html").read_text())
    assert said in text and "0.987" not in text and "Someone" not in text
    assert pd.read_csv(tmp_path / "report/runs.csv")["published"].isna().all()
    (line,) = pd.read_csv(tmp_path / "report/verdicts.csv").itertuples()
    assert (line.verdict, line.departures) == ("not judged", "data.noise=0.1")
    for figure in (figures.draw(study).figure(), outcomes.bars(study).figure()):
        assert said in figure.get_suptitle() and not figure.legends
        assert not any(0.987 in np.ravel(line.get_ydata()) for line in figure.axes[0].lines)


def test_separate_runs_are_grouped_by_their_settings_and_data(tmp_path):
    for name, changes, level, path in [
        ("a", {}, 0.6, "/one"),
        ("deep/b", {"seed": 1, "checkpoint_every": 5}, 0.8, "/one"),
        ("c", {"seed": 2}, 0.1, "/two"),
        ("d", {"model.core": "gru"}, 0.5, "/one"),
    ]:
        data = {"fingerprint": path[1:], "path": path}
        config = invented.config({"model.heads": 4, **changes})
        invented.run(tmp_path / name, config, level, data=data)
    (study,) = studies.collect(tmp_path)
    assert {pool.label: pool.mean("icl/accuracy") for pool in study.pools} == {
        "model.core=transformer (/one #one)": 0.7,
        "model.core=transformer (/two #two)": 0.1,
        "model.core=gru (/one #one)": 0.5,
    }


def test_a_table_has_each_run_once_in_typed_columns(tmp_path):
    axes = {"data.p_bursty": (0.9, 0.0), "model.core": ("gru", "lstm"), "model.layers": (1, 2)}
    usual = {"model.heads": 4}
    invented.sweep(tmp_path / "s", sweeps.grid(axes), lambda config: config.data.p_bursty, usual)
    one = {key: values[:1] for key, values in axes.items()}
    assert invented.sweep(tmp_path / "s", sweeps.grid(one), [None] * 3, usual, "t").runs[0].rows
    (tmp_path / "link").symlink_to(tmp_path / "s")
    frame = emergent_icl.table(tmp_path / "s", tmp_path / "link", tmp_path)
    assert list(frame) == ["run", "point", "state", "seed", *axes, "step", "icl/accuracy"]
    assert len(frame) == 8 * 3 * 10 and frame["icl/accuracy"].equals(frame["data.p_bursty"])
    assert frame["model.layers"].dtype == frame["step"].dtype == np.int64
    with pytest.raises(emergent_icl.UserError, match="does not exist"):
        emergent_icl.table(tmp_path / "missing")


def test_a_table_of_an_exported_file(tiny_run, tmp_path):
    emergent_icl.load(tiny_run).export(tmp_path / "weights.npz")
    frame = emergent_icl.table(tmp_path / "weights.npz")
    assert frame["icl/loss"].tolist() == [row["icl/loss"] for row in helpers.metrics(tiny_run)]


def test_a_zip_of_a_runs_files_is_refused_by_name(tmp_path):
    invented.run(tmp_path / "run", invented.config(), 0.5)
    archive = shutil.make_archive(tmp_path / "files", "zip", tmp_path / "run")
    with pytest.raises(emergent_icl.UserError, match="files.zip"):
        emergent_icl.table(archive)


@pytest.mark.parametrize("former_end", [85, 95])  # The first is a scheduled checkpoint too.
def test_the_former_end_of_an_extended_run_is_not_in_its_window(tmp_path, former_end):
    config = invented.config({"steps": 100, "eval_every": 10, "checkpoint_every": 17})
    steps = sorted([*range(10, 101, 10), former_end])
    invented.run(tmp_path / "a", config, {"train/loss": 1.0, "fresh/loss": steps}, steps)
    assert studies.collect(tmp_path)[0].pools[0].scores("fresh/loss") == [95]


@pytest.mark.parametrize(
    ("changes", "losses", "count"),
    [
        ({"init_from": "/parent", "train_seed": 7}, [1.0, 1.0001], 1),
        ({"init_from": "/parent", "train_seed": 7, "init_modules": ("head",)}, [1.0, 1.0], 1),
        ({"init_from": "/parent", "train_seed": 7, "init_modules": ("head",)}, [1.0, 1.1], 2),
        ({"init_from": "/parent"}, [1.0, 1.0], 2),
        ({"init_seed": 3, "train_seed": 7}, [1.0, 1.0001], 1),
    ],
)
def test_copies_of_one_training_count_as_one_run(tmp_path, changes, losses, count):
    for seed, loss in enumerate(losses):
        curves = {"train/loss": loss, "icl/accuracy": 0.9 + seed / 100}
        invented.run(tmp_path / f"{seed}", invented.config({"seed": seed, **changes}), curves)
    assert len(studies.collect(tmp_path)[0].runs) == count


def test_a_sweep_of_one_training_under_three_seeds_gets_no_verdict(tmp_path):
    sweep = sweeps.grid({"data.p_bursty": (1.0, 0.0)}, checks=[Check("icl", "1", "0")])
    curves = [{"train/loss": 1.0, "icl/accuracy": level} for level in [0.9] * 3 + [0.5] * 3]
    study = invented.sweep(tmp_path, sweep, curves, {"train_seed": 7})
    assert (len(study.runs), verdicts.verdict(study)) == (2, "inconclusive")


def measured_sweep(root, definition):
    """Evaluates at steps 5 and 10, and has a weight norm measured at step 0 and each checkpoint."""
    curves = {"train/loss": 1.0, "icl/accuracy": [0.5, 0.6], "icl/copied_queries": [0.25, None]}
    sweep = sweeps.grid({"data.p_bursty": (1.0, 0.0)}, checks=[Check("weight_norm", "1", "0")])
    changes = {"eval_every": 5, "checkpoint_every": 3}
    for run in invented.sweep(root, sweep, [curves] * 6, changes, steps=[5, 10]).runs:
        norm = 10 * run.values["data.p_bursty"] + run.values["seed"] / 8
        writer = measurements.Writer(files.as_path(root / run.folder), definition(run))
        for step, value in {0: 0, 3: 0, 9: norm, 10: norm + 1}.items():
            writer.add(step, {"weight_norm": value})


def test_two_definitions_of_a_result_are_never_mixed(tmp_path):
    measured_sweep(tmp_path, lambda run: {"edited": run.values["data.p_bursty"] == 0})
    assert verdicts.verdict(studies.collect(tmp_path)[0]) == "inconclusive"
    last = emergent_icl.table(tmp_path).query("step == 10")
    assert "weight_norm" not in last
    assert last[["weight_norm #1", "weight_norm #2"]].count().tolist() == [3, 3]


def test_results_measured_afterwards_are_metrics_like_any_other(tmp_path):
    measured_sweep(tmp_path, lambda run: "norm")
    assert "s: reproduced" in page.write(tmp_path)
    frame = emergent_icl.table(tmp_path).query("seed == 0 and `data.p_bursty` == 1")
    np.testing.assert_equal(frame["weight_norm"].to_numpy(), [0, 0, np.nan, 10, 11])
    np.testing.assert_equal(frame["icl/copied_queries"].to_numpy()[1:], [np.nan, 0.25, np.nan, 0])
    assert (tmp_path / "report/s.final.csv").read_text().splitlines()[:5] == [
        "point,seed,steps,state,metric,final,window_mean,peak",
        "0,0,10,finished,icl/accuracy,0.6,0.6,0.6",
        "0,0,10,finished,weight_norm,1.0,0.5,1.0",
        "0,1,10,finished,icl/accuracy,0.6,0.6,0.6",
        "0,1,10,finished,weight_norm,1.125,0.625,1.125",
    ]


def test_a_report_shows_few_metrics_unless_told_which(tmp_path):
    names = ["loss", "error", "error@naive", "spread"]
    curves = {f"{name}/{measure}": 1 / 3 for name in ("waves", "ood") for measure in names}
    invented.run(tmp_path / "run", invented.config(), curves)
    assert studies.collect(tmp_path)[0].shown == ["waves/loss", "ood/loss"]
    page.write(tmp_path, metrics=["ood/spread"])
    lines = (tmp_path / "report/runs.final.csv").read_text().splitlines()
    assert lines[1:] == ["runs,0,10,finished,ood/spread,0.3333,0.3333,0.3333"]
    with pytest.raises(emergent_icl.UserError, match="'ood/spred'. Did you mean ood/spread"):
        page.write(tmp_path, metrics=["ood/spred"])


def test_the_sampled_marginal_follows_the_config():
    shares = frequencies.sampled_marginal(helpers.tiny({"data.zipf_exponent": 1.0}))
    np.testing.assert_allclose(shares[0] / shares[[1, 3, 9]], [2, 4, 10], rtol=0.03)


@pytest.mark.parametrize("text", ["Café café\nnaïve", "\ufeffCafe\u0301\u00a0CAFÉ\r\nnaïve\r\n"])
def test_a_corpus_counts_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "text.txt").write_bytes(text.encode())
    assert frequencies.read_corpus(tmp_path / "text.txt") == [2, 1]


@pytest.mark.parametrize(
    ("icl", "iwl", "words"),
    [
        (0.93, 0.02, "learned to read"),
        (0.5, 0.99, "memorised"),
        (0.5, 0.0, "neither"),
        (0.9, 0.9, "both"),
    ],
)
def test_the_demo_says_only_what_it_measured(icl, iwl, words):
    said = demo.sentence("so", {"icl/accuracy": icl, "iwl/accuracy": iwl})
    assert words in said and f"{icl:.0%} of new" in said and f"{iwl:.0%} of its" in said
