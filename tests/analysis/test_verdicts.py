"""Verdicts, from invented runs."""

import math

import numpy as np
import pytest
from scipy import stats

from emergent_icl import UserError
from emergent_icl.analysis.report import intervals, verdicts
from emergent_icl.runs import identity, sketches
from emergent_icl.training.sweeping import planning
from emergent_icl.training.sweeps import Check, Point, Sweep
from tests import helpers
from tests.analysis import invented

POINTS = [Point("high", {"data.p_bursty": 1.0}), Point("low", {})]
SWEEP = Sweep(POINTS, claim="High is higher.", checks=[Check("icl", "high", "low")])
GROUP = [Point(point.label, point.changes, "search") for point in POINTS]


def compared(root, check, curves, points=POINTS, seeds=3, **fields):
    curves = [{check.evaluator: curve} for curve in curves]
    study = invented.sweep(root, Sweep(points, checks=[check], **fields), curves, seeds=seeds)
    return verdicts.comparisons(study)[0]


def drop(step):
    """A loss that falls from 1 to 0 after a step, passing 0.25 three quarters of a step later."""
    return [float(now <= step) for now in range(1, 11)]


@pytest.mark.parametrize(
    ("curves", "verdict"),
    [
        ([0.9, 0.85, 0.88, 0.5, 0.52, 0.49], "reproduced"),
        ([0.9, "diverged", 0.88, 0.5, 0.52, 0.49], "inconclusive"),
        ([0.9, math.nan, 0.88, 0.5, 0.52, 0.49], "inconclusive"),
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
    assert verdicts.verdict(invented.sweep(tmp_path, SWEEP, curves)) == verdict


@pytest.mark.parametrize("reaches", [None, 0.25])
def test_a_check_on_the_seeds_that_did_not_diverge_is_open_with_the_count(tmp_path, reaches):
    sweep = Sweep(POINTS, checks=[Check("icl/loss", "high", "low", reaches=reaches)])
    late, early = {"icl/loss": drop(9)}, {"icl/loss": drop(1)}
    whole = invented.sweep(tmp_path / "whole", sweep, [late] * 3 + [early] * 3)
    study = invented.sweep(tmp_path / "lost", sweep, [late, "diverged", late] + [early] * 3)
    assert verdicts.comparisons(whole)[0].outcome == "holds"
    (check,) = verdicts.comparisons(study)
    assert check.outcome == "open" and "1 of 3 diverged" in str(check.higher)


def test_a_point_with_diverged_seeds_is_not_the_best_of_its_group(tmp_path):
    sweep, lucky = Sweep(GROUP, checks=[Check("icl", "search", 0.7)]), [0.9] * 4 + ["diverged"]
    study = invented.sweep(tmp_path / "a", sweep, lucky + [0.5] * 5, seeds=5)
    (check,) = verdicts.comparisons(study)
    assert (check.higher.name, check.outcome) == ("low", "fails")
    (check,) = verdicts.comparisons(invented.sweep(tmp_path / "b", sweep, lucky * 2, seeds=5))
    assert check.outcome == "open" and "low: 1 of 5 diverged" in str(check.higher)


def test_the_interval_is_welchs():
    high, low = [0.9, 0.7, 0.85], [0.5, 0.52, 0.49, 0.6]
    found = verdicts.Comparison("icl", [verdicts.Side("", high)], [verdicts.Side("", low)], 0)
    expected = stats.ttest_ind(high, low, equal_var=False).confidence_interval(0.9)
    assert found.interval == pytest.approx(tuple(expected))


def test_a_group_is_its_best_point_and_a_fixed_accuracy_needs_no_margin(tmp_path):
    sweep = Sweep(GROUP, checks=[Check("icl", "search", 0.78), Check("icl", 0.6, "search")])
    study = invented.sweep(tmp_path, sweep, [0.5] * 6 + [0.8, 0.801, 0.802] * 2, seeds=6)
    found = [(check.higher.name, check.outcome) for check in verdicts.comparisons(study)]
    assert found == [("low", "holds"), ("0.6", "fails")]


def test_the_best_loss_of_a_group_is_the_lowest(tmp_path):
    found = compared(tmp_path, Check("icl/loss", "search", 1.0), [3.0] * 6 + [0.2] * 6, GROUP, 6)
    assert (found.higher.name, found.outcome) == ("low", "fails")


@pytest.mark.parametrize(
    ("higher", "margin", "outcome"),
    [(0.03, None, "fails"), (0.03, 0.01, "holds"), (0.0, -0.05, "holds"), (0.0, -0.005, "fails")],
)
def test_a_check_on_another_metric_has_its_own_margin(tmp_path, higher, margin, outcome):
    check, curves = Check("markov/kl", "high", "low", margin), [higher] * 3 + [0.01, 0.011, 0.009]
    assert compared(tmp_path, check, curves).outcome == outcome


@pytest.mark.parametrize("rising", [False, True])
def test_times_to_learn_are_compared_as_a_ratio(tmp_path, rising):
    curves = [[abs(rising - value) for value in drop(step)] for step in (6, 7, 8, 1, 2, 2)]
    check = Check("icl/loss", "high", "low", reaches=abs(rising - 0.25))
    found = compared(tmp_path, check, curves)
    late, early = [6.75, 7.75, 8.75], [1.75, 2.75, 2.75]
    assert (found.higher.values, found.lower.values, found.outcome) == (late, early, "holds")
    assert found.difference == pytest.approx(stats.gmean(late) / stats.gmean(early))
    welch = stats.ttest_ind(np.log(late), np.log(early), equal_var=False)
    assert found.interval == pytest.approx(np.exp(welch.confidence_interval(0.9)))


def test_time_in_sequences_follows_each_points_batch(tmp_path):
    points = [Point("high", {"batch_size": 32}), POINTS[1]]
    check = Check("icl/loss", "high", "low", reaches=0.25)
    found = compared(tmp_path, check, [drop(2)] * 6, points, time="sequences")
    assert (found.higher.values[0], found.difference) == pytest.approx((2.75 * 32, 4))


@pytest.mark.parametrize(
    ("steps", "outcome"),
    [
        ((10, 10, 10, 2, 2, 3), "holds"),  # 10 never falls. Any later time points the same way.
        ((2, 2, 3, 10, 10, 10), "fails"),
        ((10, 10, 10, 10, 10, 10), "open"),
        ((10, 10, 10, 1, 1, 10), "open"),
        ((10, 10, 10, 9, 9, 9), "open"),  # At least 1.03 times as long, and maybe far more.
        ((0, 0, 0, 2, 2, 3), "open"),  # 0 has fallen by its first evaluation: it is not slow.
        ((0, 0, 0, 10, 10, 10), "open"),
        ((10, 10, 10, 0, 0, 0), "open"),
    ],
)
def test_a_censored_run_decides_only_what_it_can(tmp_path, steps, outcome):
    check = Check("icl/loss", "high", "low", reaches=0.25)
    assert compared(tmp_path, check, map(drop, steps)).outcome == outcome


def test_runs_that_all_start_beyond_the_level_are_not_slow(tmp_path):
    check = Check("icl/loss", "high", 5, reaches=0.25)
    assert compared(tmp_path, check, [0.1] * 10, seeds=5).outcome == "open"


@pytest.mark.parametrize("sides", [("high", 0.75), (0.95, "high"), (0.75, "high")])
def test_four_seeds_decide_nothing_against_a_fixed_number(tmp_path, sides):
    check = Check("icl", *sides)
    few = compared(tmp_path / "a", check, [0.9] * 4, POINTS[:1], seeds=4)
    assert (few.outcome, few.remark) == ("open", "needs 5 seeds against a fixed number")
    enough = compared(tmp_path / "b", check, [0.9] * 5, POINTS[:1], seeds=5)
    assert (enough.outcome, enough.remark) == ("fails" if sides[0] == 0.75 else "holds", "")


def test_a_group_with_a_point_that_was_not_measured_is_open(tmp_path):
    sweep = Sweep(GROUP, checks=[Check("icl", 0.6, "search")])
    study = invented.sweep(tmp_path, sweep, [0.5] * 5 + [{"iwl/accuracy": 0.1}] * 5, seeds=5)
    assert verdicts.comparisons(study)[0].outcome == "open"


@pytest.mark.parametrize("best_is_highest", [True, False])
def test_choosing_the_best_of_five_points_does_not_add_false_verdicts(best_is_highest):
    wrong = []
    for draw in np.random.default_rng(0).normal(size=(1_000, 6, 5)):
        single, *group = map(intervals.Sample, draw)
        low, high = intervals.between_best(group, [single], best_is_highest)
        wrong.append([low > 0, high < 0])
    assert 0.02 < np.mean(wrong, axis=0).max() < 0.06


@pytest.mark.parametrize("seeds", range(2, 10))
def test_seeds_that_learn_or_not_seldom_beat_a_number_between_the_two(seeds):
    rate = 0.0
    for learned in range(seeds + 1):
        sample = intervals.Sample([1.0] * learned + [0.5] * (seeds - learned))
        low, _ = intervals.between_best([sample], [intervals.Sample([0.75], fixed=True)])
        rate += (low > 0) * stats.binom.pmf(learned, seeds, 0.5)
    assert rate <= 0.05 and (rate > 0) == (seeds >= 5)


@pytest.mark.parametrize(("key", "outcome"), [("data.shots", "open"), ("data.split_seed", "holds")])
def test_points_are_compared_only_on_the_data_that_their_settings_give(tmp_path, key, outcome):
    sweep = Sweep([Point("high", {key: 2}), POINTS[1]], checks=SWEEP.checks)
    records = {index: {"data": {"fingerprint": "other"}} for index in range(3)}
    study = invented.sweep(tmp_path, sweep, [0.9] * 3 + [0.5] * 3, records=records)
    assert verdicts.comparisons(study)[0].outcome == outcome


def test_a_short_run_that_never_learns_is_not_a_quick_one(tmp_path):
    points = [POINTS[0], Point("low", {"steps": 2})]
    check = Check("icl/loss", "high", "low", reaches=0.25)
    found = compared(tmp_path, check, map(drop, [8, 8, 8, 10, 10, 10]), points)
    assert (found.outcome, found.lower.latest) == ("open", [math.inf] * 3)


def computing(loss):
    """Returns the record of a run whose code gave this loss on the checks' inputs."""
    parts = {name: [(0, {})] for name in identity.PARTS}
    parts["loss"] = [(0, {"losses": sketches.of_array(np.full(4, loss))})]
    return {"behaviour": {"steps": 10, "parts": parts, "rates": {}, "measures": {}}}


@pytest.mark.parametrize(
    ("record", "pools"),
    [
        ({"data": {"fingerprint": "other", "path": "/b"}}, 3),
        ({"data": {"fingerprint": "f", "path": "/moved"}}, 2),
        (computing(1.01), 3),
        (computing(1.000001), 2),
        ({}, 2),  # As a run of formats 1 to 3.
    ],
)
def test_runs_on_other_data_or_code_are_not_pooled(tmp_path, record, pools):
    usual = computing(1.0)
    records = {0: usual, 1: usual, 2: record}
    study = invented.sweep(tmp_path, SWEEP, [0.9] * 3 + [0.5] * 3, records=records)
    assert len({pool.label for pool in study.pools}) == pools
    assert verdicts.comparisons(study)[0].outcome == ("holds" if pools == 2 else "open")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"time": "epochs"}, "steps, sequences"),
        ({"show": "icl"}, "needs show="),
        ({"checks": [Check("icl", 0.6, 0.5)]}, "no point"),
        ({"checks": [Check("icl", "high", 0, reaches=0.7)]}, "above 0"),
    ],
)
def test_a_sweep_that_could_not_be_reported_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        planning.plan("s", Sweep(POINTS, **fields), helpers.tiny(), 1)
