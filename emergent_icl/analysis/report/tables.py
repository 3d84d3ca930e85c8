"""The report's CSV files."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence

from emergent_icl import plots
from emergent_icl.analysis.report import emergence, layout, verdicts
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.results import Result
from emergent_icl.analysis.report.studies import Study
from emergent_icl.tasks.measures import COPIES

Line = dict[str, object]  # One line of a table, by column.
_SUMMARY_COLUMNS = (
    "chance",
    "last_step",
    "final",
    "window_mean",
    "peak",
    "peak_step",
    "emergence_step",
    "emergence",
    "lowest",
    COPIES,
)


def run_lines(study: Study, setting_keys: Sequence[str]) -> Iterator[Line]:
    """Yields the lines of runs.csv: one for each run and metric, or one for a run without any."""
    keys = dict.fromkeys([*study.main_results, *study.shown])
    for pool in study.pools:
        for run in pool.runs:
            for key in [key for key in keys if key in run.curves] or [""]:
                yield {
                    **_identity(study, pool, run),
                    "state": run.state,
                    "evaluator": run.metrics[key].short if key else "",
                    **(_summary(run, key) if key else dict.fromkeys(_SUMMARY_COLUMNS, math.nan)),
                    "published": study.published(pool, key),
                    "data": run.data,
                    **{name: run.values.get(name) for name in setting_keys},
                }


def final_lines(study: Study) -> Iterator[Line]:
    """Yields the lines of NAME.final.csv: one for each point, seed and shown metric.

    The table is meant to be committed, so it has no paths or dates, and four significant digits.
    """
    for pool in layout.ordered(study):
        for run in pool.runs:
            for key in study.shown:
                measured = key in run.curves
                yield {
                    "point": pool.label,
                    "seed": run.values["seed"],
                    "steps": run.values["steps"],
                    "state": run.state,
                    "metric": key,
                    "final": _rounded(run.final(key)) if measured else None,
                    "window_mean": _rounded(run.window_mean(key)) if measured else None,
                    "peak": _rounded(run.curves[key].values.max()) if measured else None,
                }


def curves_csv(studies: Sequence[Study], setting_keys: Sequence[str]) -> str:
    """Returns the text of curves.csv: a line for each run, step and metric."""
    lines: list[str] = []
    for study in studies:
        for pool in study.pools:
            for run in pool.runs:
                lines += _curve_lines(_identity(study, pool, run), run, setting_keys)
    header = ["sweep", "point", "seed", "folder", "step", "metric", "value", COPIES, *setting_keys]
    return "\n".join([_cells(header), *lines, ""]) if lines else ""


def check_lines(study: Study) -> Iterator[Line]:
    """Yields the lines of verdicts.csv: one for each check."""
    verdict = verdicts.verdict(study)
    for check in verdicts.comparisons(study):
        line: Line = {
            "sweep": study.name,
            "verdict": verdict,
            "evaluator": check.evaluator,
            "higher": check.higher.name,
            "higher_mean": check.higher.mean,
            "lower": check.lower.name,
            "lower_mean": check.lower.mean,
            "difference": math.nan if check.crossing else check.difference,
            "ratio": check.difference if check.crossing else math.nan,
            "interval_low": check.interval[0],
            "interval_high": check.interval[1],
            "outcome": check.outcome,
            "margin": check.margin,
            "reaches": check.crossing and check.crossing.level,
            "unit": check.crossing and check.crossing.unit,
        }
        for name, side in (("higher", check.higher), ("lower", check.lower)):
            line[f"{name}_seeds"] = "" if side.fixed else side.seeds
            line[f"{name}_censored"] = side.censored
            line[f"{name}_{COPIES}"] = side.copies
        yield line | {"departures": "; ".join(study.sweep.departures), "remark": check.remark}


def as_csv(lines: Sequence[Line]) -> str:
    """Returns the text of a CSV file with a header, or an empty text if there are no lines."""
    rows = [_cells(line.values()) for line in lines]
    return "\n".join([_cells(lines[0]), *rows, ""]) if lines else ""


def _identity(study: Study, pool: SeedPool, run: Result) -> Line:
    seed = run.values["seed"]
    return {"sweep": study.name, "point": pool.label, "seed": seed, "folder": run.folder}


def _summary(run: Result, key: str) -> Line:
    """Reduces one curve to `_SUMMARY_COLUMNS`."""
    steps, values = run.curves[key]
    emerged = emergence.of(run, key)
    return {
        "chance": run.chance(key),
        "last_step": steps[-1],
        "final": run.final(key),
        "window_mean": run.window_mean(key),
        "peak": values.max(),
        "peak_step": steps[values.argmax()],
        "emergence_step": emerged.step,
        "emergence": emerged.rule,
        "lowest": values.min(),
        COPIES: run.copies(key),
    }


def _curve_lines(identity: Line, run: Result, setting_keys: Sequence[str]) -> Iterator[str]:
    # A sweep can have a million lines, so the cells that repeat are formatted only once.
    start = _cells(identity.values())
    values = [run.values.get(key) for key in setting_keys]
    names = {key: _cells([key]) for key in run.metrics}
    ends = {key: _cells([run.copies(key), *values]) for key in run.metrics}
    for row in run.rows:
        for key, value in row.items():
            if key != "step":
                yield f"{start},{row['step']},{names[key]},{value},{ends[key]}"


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _cells(values: Iterable[object]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(map(_cell, values))
    return plots.printable(buffer.getvalue().removesuffix("\r\n"))


def _cell(value: object) -> object:
    """Leaves a missing number blank, and keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return None if isinstance(value, float) and math.isnan(value) else value
