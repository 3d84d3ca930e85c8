"""What measures declare, and what undeclared names mean."""

import json

import pytest

import emergent_icl
from emergent_icl import tasks
from emergent_icl.analysis.report import figures, studies
from emergent_icl.runs import curves
from emergent_icl.tasks import measures
from emergent_icl.tasks.pairs import answers
from tests.analysis import invented
from tests.tokens import common


def test_a_declaration_overrules_what_a_name_suggests(tmp_path):
    declared = {
        "stop_loss": tasks.Measure(better="higher"),
        "naive": tasks.Measure(reference_for="stop_loss", label="last value"),
        "spread": tasks.Measure(main=False),
    }
    recorded = json.loads(json.dumps(measures.record(declared)))
    values = {"own/spread": 3.0, "own/stop_loss": 1.0, "own/naive": 2.0}
    invented.run(tmp_path / "run", invented.config(), values, measures=recorded)
    (study,) = studies.collect(tmp_path)
    assert study.shown == ["own/stop_loss"] and study.runs[0].direction("own/stop_loss") == 1
    (legend,) = figures.draw(study).figure().legends
    assert [text.get_text() for text in legend.texts] == ["Reference: last value"]
    _, panel = curves.draw(study.runs[0].rows, {}, (), recorded).axes
    assert [line.get_ydata()[0] for line in panel.lines] == [1, 2]


@pytest.mark.parametrize("name", ["pairs", "markov", "regression", "text"])
def test_a_run_without_declarations_has_the_same_results_and_references(name):
    declared = answers.MEASURES if name == "pairs" else common.task(name).measures
    keys = [f"test/{measure}" for measure in declared]
    old, new = measures.describe(keys), measures.describe(keys, measures.record(declared))
    for key in keys:
        assert old[key].is_result == new[key].is_result
        assert old[key].reference_for == new[key].reference_for
        assert old[key].measure.better in (None, new[key].measure.better)


def test_a_result_without_an_evaluator_keeps_its_name():
    metric = measures.describe(["weight_norm"])["weight_norm"]
    assert (metric.evaluator, metric.short, metric.is_result) == ("", "weight_norm", True)


def test_a_wrong_declaration_is_refused():
    with pytest.raises(emergent_icl.UserError, match="better='higher'"):
        tasks.Measure(better="low")
    with pytest.raises(emergent_icl.UserError, match="'error'. must be a tasks.Measure"):
        measures.record({"error": "lower"})
