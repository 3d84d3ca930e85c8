"""Verdicts and reports, from run directories that hold invented accuracies."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from emergent_icl import files
from emergent_icl.analysis import demo, frequencies, results, verdicts
from emergent_icl.runs.directory import RunDir
from emergent_icl.runs.recorder import Recorder
from emergent_icl.training import manifests, sweeps
from emergent_icl.training.sweeps import Check, Point, Sweep
from tests import helpers

POINTS = [Point("high", {"data.zipf_exponent": 1.0}), Point("low", {})]
SWEEP = Sweep(POINTS, claim="High is higher.", checks=[Check("icl", "high", "low")])


def invent(root, curves, sweep=SWEEP):
    """Writes a sweep of 3 seeds. A curve is a level, up to 10 accuracies, "diverged" or None."""
    plan = sweeps.plan("s", sweep, helpers.tiny({"steps": 10}), seeds=3)
    manifests.write(files.as_path(root), plan)
    for member, curve in zip(plan.members, curves, strict=True):
        if curve is None:
            continue
        run = RunDir.at(root / member.folder)
        recorder = Recorder(run, member.config, lambda: None)
        recorder.begin({"data": {"fingerprint": "f"}, "chances": {"icl": 0.5}}, {}, None)
        if curve == "diverged":
            recorder.mark_diverged(1)
            continue
        values = [curve] * 10 if isinstance(curve, float) else curve
        rows = [
            {"step": step, "train/loss": 1, "icl/accuracy": value, "icl/open_accuracy": value}
            for step, value in enumerate(values, 1)
        ]
        files.write(run.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return results.collect(root)[0]


@pytest.mark.parametrize(
    ("curves", "verdict"),
    [
        ([0.9, 0.85, 0.88, 0.5, 0.52, 0.49], "reproduced"),
        ([0.9, "diverged", 0.88, 0.5, 0.52, 0.49], "reproduced"),
        ([0.5, 0.52, 0.49, 0.9, 0.85, 0.88], "not reproduced"),
        ([0.51, 0.511, 0.512, 0.5, 0.501, 0.502], "not reproduced"),  # Certain, but trifling.
        ([0.5] * 6, "not reproduced"),
        ([0.99, 0.5, 0.8, 0.5, 0.52, 0.49], "inconclusive"),  # The seeds disagree.
        ([0.9, 0.85, [0.9] * 9, 0.5, 0.52, 0.49], "inconclusive"),  # Unfinished.
        ([0.9, "diverged", "diverged", 0.5, 0.52, 0.49], "inconclusive"),
        ([None] * 6, "inconclusive"),
    ],
)
def test_the_rule_gives_all_three_verdicts(tmp_path, curves, verdict):
    assert verdicts.verdict(verdicts.comparisons(invent(tmp_path, curves))) == verdict


def test_the_interval_is_welchs():
    high, low = [0.9, 0.7, 0.85], [0.5, 0.52, 0.49, 0.6]
    found = verdicts.compare("icl", verdicts.Side("", high), verdicts.Side("", low))
    expected = stats.ttest_ind(high, low, equal_var=False).confidence_interval(0.9)
    assert found.interval == pytest.approx(tuple(expected))


def test_a_group_is_its_best_point_and_a_fixed_accuracy_needs_no_margin(tmp_path):
    group = [Point(point.label, point.changes, "search") for point in POINTS]
    sweep = Sweep(group, checks=[Check("icl", "search", 0.78), Check("icl", 0.6, "search")])
    compared = verdicts.comparisons(invent(tmp_path, [0.5, 0.5, 0.5, 0.8, 0.801, 0.802], sweep))
    assert [(check.higher.name, check.outcome) for check in compared] == [
        ("low", "holds"),
        ("0.6", "fails"),
    ]


def test_a_report_of_an_unfinished_sweep(tmp_path, capsys):
    fading = [0.5, 0.7, 0.8, 0.95, 0.9, 0.8, 0.7, 0.7, 0.6, 0.5]
    label = "=1+1 <script>$\\x$"
    sweep = Sweep([Point(label, POINTS[0].changes), POINTS[1]], checks=[Check("icl", label, "low")])
    invent(tmp_path, [fading, [0.5, 0.9], "diverged", 0.5, 0.5, None], sweep)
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
    page = (tmp_path / "report/index.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="([^#]{5})', page) == ["data:"] * 3
    for name in ("s", "s.marginals", "corpus.words"):
        assert (tmp_path / f"report/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_report_of_one_run(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    assert helpers.call("report", f"--workdir={run}") == 0
    table = pd.read_csv(run / "report/runs.csv").set_index("evaluator")
    assert table["final"]["iwl"] == helpers.metrics(run)[-1]["iwl/accuracy"]
    assert table["chance"].to_dict() == pytest.approx({"icl": 1 / 2, "iwl": 1 / 32})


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
