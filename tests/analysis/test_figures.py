"""What the report's figures draw, from invented runs."""

import itertools

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from emergent_icl.analysis.report import figures, frequencies, layout, outcomes, page, studies
from emergent_icl.runs import curves as one_run
from emergent_icl.training import sweeps
from emergent_icl.training.sweeps import Check, Point, Sweep
from tests import helpers
from tests.analysis import invented


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_a_phase_diagram_has_sorted_axes_whatever_the_order_of_its_points(tmp_path):
    def level(config):
        missing = config.seed and (config.data.p_bursty, config.data.num_classes) == (1, 16)
        return None if missing else config.data.p_bursty / 2 + config.data.num_classes / 1_000

    sweep = sweeps.grid({"data.p_bursty": (1.0, 0.0, 0.2), "data.num_classes": (64, 256, 16)})
    study = invented.sweep(tmp_path, sweep, level)
    figure = outcomes.phases(study).figure()
    ax = figure.axes[0]
    (mesh,) = ax.collections
    np.testing.assert_allclose(mesh.get_array(), np.add.outer([0.016, 0.064, 0.256], [0, 0.1, 0.5]))
    ticks = [text.get_text() for text in (*ax.get_xticklabels(), *ax.get_yticklabels())]
    assert ticks == ["0", "0.2", "1", "16", "64", "256"]
    assert [text for text in texts(ax) if "*" in text] == ["0.52*"]
    assert texts(ax)[-1].split() == ["1", "seed", "at", "1,", "16"]
    assert figure.get_suptitle() == "Burstiness against training classes"
    assert [len(panel.lines) for panel in figures.draw(study).figure().axes] == [8, 10, 10]


def test_titles_keep_a_users_names_and_a_constant_has_no_panel_of_emergence(tmp_path):
    curves = {"ood/accuracy": 0.7, "ood/my_score": jump(3), "weight_norm": 1.0}
    sweep = sweeps.grid({"data.p_bursty": (0.0, 1.0)}, show=["ood", "ood/my_score", "weight_norm"])
    study = invented.sweep(tmp_path, sweep, [curves] * 6, untrained={"ood/my_score": 0.5})
    assert [(ax.get_title(), ax.get_ylabel()) for ax in outcomes.trend(study).figure().axes] == [
        ("ood", "Accuracy"),
        ("ood", "my_score"),
        ("weight_norm", "weight_norm"),
        ("ood", "Steps to emergence\n(my_score)"),
    ]


def test_a_tall_figure_is_split_into_pages(tmp_path):
    sweep = sweeps.grid({"data.p_bursty": np.linspace(0, 1, 5).tolist()}, facet="data.p_bursty")
    curves = {"icl/accuracy": 0.7, "iwl/accuracy": 0.1}
    sheet = figures.draw(invented.sweep(tmp_path, sweep, [curves] * 5, seeds=1))
    pages = sheet.pages(sheet.figure())
    assert [len(one.axes) for one in pages] == [8, 2] and pages[0].get_figheight() <= 9


def test_a_third_axis_gives_facets_and_text_axes_go_there_first(tmp_path):
    axes = {"model.core": ("gru", "lstm"), "data.p_bursty": (0.0, 1.0), "model.layers": (1, 2)}
    sweep, usual = sweeps.grid(axes), {"model.heads": 4}
    study = invented.sweep(tmp_path, sweep, lambda c: len(c.model.core) / 10, usual)
    maps = [ax for ax in outcomes.phases(study).figure().axes if ax.get_title()]
    found = {ax.get_title().splitlines()[1]: ax.collections[0].get_array().mean() for ax in maps}
    assert found == pytest.approx({"Core: gru": 0.3, "Core: lstm": 0.4})


def test_one_numeric_axis_gives_outcome_and_emergence_against_it(tmp_path):
    def curve(config):
        return [0.9 if step * config.data.p_bursty >= 3 else 0.5 for step in range(1, 11)]

    published = {"published": {"0.5": {"icl": 0.54}}, "source": "Someone"}
    sweep = sweeps.grid({"data.p_bursty": (1.0, 0.0, 0.5)}, **published)
    study = invented.sweep(tmp_path, sweep, curve)
    above, below = outcomes.trend(study).figure().axes
    np.testing.assert_allclose(above.lines[0].get_xydata(), [[0, 0.5], [0.5, 0.9], [1, 0.9]])
    np.testing.assert_allclose(below.lines[-1].get_ydata(), [np.nan, 6, 3])
    assert texts(below) == ["never in 3 of 3 at 0"]
    figure = figures.draw(study).figure()
    lines, (legend,) = figure.axes[0].lines, figure.legends
    assert [text.get_text() for text in legend.texts] == ["0", "0.5", "1"]
    assert "Someone" in legend.get_title().get_text()
    (mark,) = (line for line in lines if line.get_marker() == "D")
    assert (mark.get_ydata()[0], mark.get_color()) == (0.54, lines[3].get_color())


def test_settings_that_follow_from_an_axis_do_not_hide_it(tmp_path):
    study = invented.sweep(
        tmp_path, sweeps.named(["classes"], helpers.tiny())["classes"], [0.5] * 9
    )
    assert layout.numeric_axis(study).values == [100, 1_600, 12_800]


def test_a_metric_without_accuracy_has_its_references_and_stages(tmp_path):
    curves = {"markov/kl": 3.0, "markov/kl@unigram": 2.0, "markov/loss": 4.0}
    sweep = Sweep([Point("one", {})], show=["markov/kl"], time="sequences", log_time=True)
    study = invented.sweep(tmp_path, sweep, [curves] * 3, {"stages": ((4, "data.p_bursty", 0.0),)})
    figure = figures.draw(study).figure()
    (ax,), (legend,) = figure.axes, figure.legends
    curve, *_, reference, stage = ax.lines
    np.testing.assert_allclose(curve.get_xydata(), [(8 * step, 3) for step in range(1, 11)])
    assert (stage.get_xdata()[0], reference.get_ydata()[0]) == (32, 2)
    assert [text.get_text() for text in legend.texts] == ["Reference: unigram"]
    assert (ax.get_title(), ax.get_ylabel()) == ("Markov chains", "KL divergence")
    assert ax.get_xscale() == "symlog" and ax.get_ylim()[1] > 3


@pytest.mark.parametrize("draw", [figures.draw, outcomes.bars, outcomes.trend])
def test_a_panel_has_its_own_chance_and_says_which_queries_are_copies(tmp_path, draw):
    def curves(config):
        return {"icl/accuracy": 0.9, "icl/copied_queries": float(config.data.exemplars == 1)}

    records = {index: {"chances": {"icl": 0.125}} for index in range(6)}
    study = invented.sweep(
        tmp_path, sweeps.grid({"data.exemplars": (1, 5)}), curves, records=records
    )
    ax = draw(study).figure().axes[0]
    assert texts(ax) == ["100% copies at 1"]
    assert [line.get_ydata()[0] for line in ax.lines if line.get_linestyle() == "--"] == [0.125]


def jump(step):
    return [1.0 if now > step else 0.5 for now in range(1, 11)]


def test_each_seed_has_its_own_curve_and_they_align_at_their_transitions(tmp_path):
    seeds = [jump(2), jump(7), jump(10)]
    study = invented.sweep(tmp_path, Sweep([Point("one", {})]), seeds)
    (ax,) = figures.draw(study).figure().axes
    assert [line.get_ydata().tolist() for line in ax.lines[:3]] == seeds and not ax.collections
    (ax,) = figures.aligned(study).figure().axes
    assert [line.get_xdata()[0] for line in ax.lines[:2]] == [1 - 2.5, 1 - 7.5]
    assert ax.get_xlim()[0] < -6.5 and texts(ax) == ["1 of 3 without a transition"]


def test_curves_align_at_the_level_that_a_check_names_and_not_without_transitions(tmp_path):
    sweep = Sweep([Point("one", {})], checks=[Check("icl", "one", 5, reaches=0.6)])
    (ax,) = figures.aligned(invented.sweep(tmp_path / "a", sweep, [jump(2)] * 3)).figure().axes
    assert ax.lines[0].get_xdata()[0] == pytest.approx(1 - 2.2)
    assert not figures.aligned(invented.sweep(tmp_path / "b", sweep, [0.5, 0.5, jump(2)]))


STEPS = [0, 1, 3, 10, 30, 100, 300, 1_000, 3_000, 10_000]
MEASURES = ["loss", "query_loss", "loss@ridge", "loss@pool", "distance.ridge", "distance.pool"]
LONG = "a_rather_long_name_of_somebodys_own_for_an_evaluator"


def measured(config):
    """Pairs, regression and a user's own, from step 0, which has no training loss."""
    rng = np.random.default_rng([config.seed, len(str(config)), int(100 * config.data.p_bursty)])
    rise = 1 / (1 + np.exp(2 * (rng.uniform(3, 8) - np.arange(10))))
    found = {f"fresh/{name}": 1e-4 * (4 - 3 * rise) for name in MEASURES}
    found |= {"fresh/loss@ridge": 1e-4 + 0 * rise, "fresh/loss@pool": 1.1e-4 + 0 * rise}
    found |= {f"{name}/accuracy": 0.5 + rise / 2.1 for name in ("icl", "icl_published", LONG)}
    found = {key: values.tolist() for key, values in found.items()}
    return found | {"train/loss": [None, *(3 - rise[1:])], "icl/copied_queries": 0.25}


def test_step_0_stays_in_view_on_a_logarithmic_axis(tmp_path):
    sweep = Sweep([Point("one", {})], show=["icl", "train/loss"])
    study = invented.sweep(tmp_path, sweep, measured, {"steps": STEPS[-1]}, steps=STEPS)
    own = one_run.draw(study.runs[0].rows, {"icl": 0.5}, ())
    for ax in (*figures.draw(study).figure().axes, *own.axes):
        assert ax.get_xscale() == "symlog"
        assert (ax.lines[0].get_xdata()[0] == 0) == ("Training" not in ax.get_title())
        assert -1 < ax.get_xlim()[0] <= ax.lines[0].get_xdata()[0]
    assert one_run.draw(study.runs[0].rows[:1], {}, ()).axes[1].lines[0].get_marker() == "o"


def test_runs_with_only_step_0_can_be_reported(tmp_path):
    sweep = sweeps.grid(
        {"data.p_bursty": (0.0, 1.0)}, show=["fresh/loss"], bars=True, log_time=True
    )
    invented.sweep(tmp_path, sweep, measured, steps=[0])
    assert "s: no claim (6 started)" in page.write(tmp_path)


def labels(figure):
    """Each text that is drawn, and its box."""
    drawn, draw = {}, Text.draw

    def noting(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            drawn[id(text)] = text.get_text(), Text.get_window_extent(text, renderer)

    canvas = FigureCanvasAgg(figure)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", noting)
        canvas.draw()
    return list(drawn.values())


def require_legible(figure):
    found, sheet = labels(figure), figure.bbox.padded(0.5)
    assert found and not [text for text, _ in found if "/" in text or "@" in text]
    panels = [(ax.get_title(), ax.bbox) for ax in figure.axes]  # Colour bars among them.
    for text, box in found + panels:
        assert sheet.contains(*box.p0) and sheet.contains(*box.p1), f"{text!r} is clipped"
    for (one, box), (other, beside) in itertools.combinations(found, 2):
        assert not box.overlaps(beside), f"{one!r} collides with {other!r}"
    for (text, box), (title, panel) in itertools.product(found, panels):
        inside = panel.contains(*box.p0) and panel.contains(*box.p1)
        assert inside or not box.overlaps(panel), f"{text!r} crosses the edge of {title!r}"


CREDIT = {"published": {"1": {"icl": 0.5}, "0": {"icl": 0.5}}, "source": "Somebody's words. " * 9}
WORDY = [Point(f"the variant with a long label, {n}", {"model.layers": n}) for n in range(1, 13)]
SWEEPS = {
    "uneven": sweeps.grid({"data.p_bursty": (0.0, 0.9, 0.95, 0.99, 1.0)}, show=["icl"], **CREDIT),
    "rates": sweeps.grid(
        {"optimizer.learning_rate": (1e-5, 1e-4, 2e-4, 3e-4, 1e-2)}, show=["fresh/loss"]
    ),
    "wordy": Sweep(WORDY, title="A long title. " * 8, show=[LONG], departures=["steps=10"]),
    "grid": sweeps.grid(
        {"data.p_bursty": np.linspace(0, 1, 8).tolist(), "model.core": ("transformer", "gru")},
        show=["fresh/distance.ridge"],
    ),
    "facets": sweeps.grid(
        {"data.zipf_exponent": (0.0, 1.0), "model.layers": (1, 2), "model.width": (8, 16)},
        show=["icl"],
    ),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_labels_are_words_that_neither_collide_nor_are_clipped(tmp_path, name):
    def some_diverge(config):
        return "diverged" if config.seed == config.model.layers else measured(config)

    study = invented.sweep(tmp_path, SWEEPS[name], some_diverge, {"steps": STEPS[-1]}, steps=STEPS)
    for draw in (figures.draw, outcomes.bars, outcomes.trend, outcomes.phases):
        if sheet := draw(study):
            for one_page in sheet.pages(sheet.figure()):
                require_legible(one_page)
                assert (one_page.get_size_inches() <= (6.751, 9.001)).all()


def test_the_figures_of_separate_runs_are_legible_too(tmp_path):
    stages = ((30, "data.p_bursty", 0.0),)
    for exponent in (0.5, 1.0):
        config = helpers.tiny({"steps": STEPS[-1], "data.zipf_exponent": exponent})
        invented.run(tmp_path / f"runs/{exponent}", config, measured(config), STEPS)
    (study,) = studies.collect(tmp_path / "runs")
    require_legible(figures.aligned(study).figure())
    require_legible(frequencies.plot_marginals(study))
    require_legible(one_run.draw(study.runs[0].rows, {"icl": 0.5}, stages))
    # Ticks that multiply once a panel has its size have longer labels than there is room for.
    curves = {"train/loss": [7.48, 6.85, 5.82], **{f"iwl_{n}/accuracy": 0.0 for n in range(4)}}
    require_legible(one_run.draw(invented.rows(curves, [500, 1_000, 1_500]), {}, ()))
