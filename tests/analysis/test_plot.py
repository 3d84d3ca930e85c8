"""`emergent_icl.plot`, on invented runs."""

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import emergent_icl
from emergent_icl.training import sweeps
from tests.analysis import invented


def curves(config):
    level = config.data.p_bursty / 2 + config.seed**2 / 100
    return {"icl/accuracy": level, "ood/error": level, "ood/error@naive": 2.0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    path = tmp_path_factory.mktemp("plot")
    invented.sweep(path, sweeps.grid({"data.p_bursty": (1.0, 0.0), "model.layers": (1, 2)}), curves)
    return path


def legend(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def test_each_seed_is_drawn_on_the_users_axes_in_the_users_style(root):
    style = {
        "axes.prop_cycle": matplotlib.cycler(color=["red", "green"]),
        "lines.linewidth": 3,
        "font.size": 20,
    }
    with matplotlib.rc_context(style):
        ax = Figure().subplots()
        assert emergent_icl.plot(root, "icl", ax, by="data.p_bursty") is ax
    *seeds, chance = ax.lines
    assert [line.get_color() for line in seeds] == ["red"] * 6 + ["green"] * 6
    assert [line.get_ydata()[0] for line in seeds[-3:]] == [0.5, 0.51, 0.54]
    assert {line.get_linewidth() for line in seeds} == {3} and ax.yaxis.label.get_size() == 20
    assert chance.get_ydata()[0] == 0.5 and legend(ax) == ["0", "1", "Chance"]


def test_a_band_is_the_range_of_the_seeds_around_their_mean(root):
    ax = emergent_icl.plot(root, "ood/error", band=True)
    pyplot.close(ax.figure)
    mean, *_, reference = ax.lines
    np.testing.assert_allclose(mean.get_ydata(), 0.5 + 0.05 / 3)
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {0.5, 0.54}
    assert reference.get_ydata()[0] == 2 and "Reference: naive" in legend(ax)
    assert (ax.get_title(), ax.get_ylabel()) == ("ood", "error")


def test_a_mean_ends_where_its_shortest_seed_does_and_says_what_diverged(tmp_path):
    sweep = sweeps.grid({"data.p_bursty": (1.0,)})
    invented.sweep(tmp_path, sweep, [0.9, [0.5] * 4, "diverged"])
    ax = emergent_icl.plot(tmp_path, "icl", Figure().subplots(), band=True)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [(step, 0.7) for step in (1, 2, 3, 4)])
    assert legend(ax)[0] == "(1 of 3 diverged)"


def test_one_of_several_sweeps_can_be_chosen(tmp_path):
    invented.sweep(tmp_path, sweeps.grid({"data.p_bursty": (1.0,)}), curves, name="a")
    invented.sweep(tmp_path, sweeps.grid({"data.p_bursty": (0.0,)}), curves, name="b")
    for name, seeds in {"": 6, "b": 3}.items():
        ax = emergent_icl.plot(tmp_path, "icl", Figure().subplots(), sweep=name)
        assert len(ax.lines) == seeds + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "iwl"}, "No run has measured 'iwl'.* icl, ood/error"),
        ({"metric": ["icl"]}, "one metric"),
        ({"metric": "icl", "by": "p_bursty"}, "Did you mean data.p_bursty"),
        ({"metric": "icl", "sweep": "t"}, "Choose from: s"),
    ],
)
def test_an_unknown_name_is_refused(root, arguments, message):
    with pytest.raises(emergent_icl.UserError, match=message):
        emergent_icl.plot(root, **arguments)
