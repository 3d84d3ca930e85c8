"""Writes a work directory's figures, tables, verdicts and web page."""

import base64
import collections
import importlib.resources
from collections.abc import Sequence
from typing import Any

import jinja2
import pandas as pd

from emergent_icl import files, settings
from emergent_icl.analysis import figures, frequencies, results, verdicts
from emergent_icl.analysis.results import Study
from emergent_icl.runs import plots


def write(workdir: files.PathLike, corpus: files.PathLike = "") -> str:
    """Fills WORKDIR/report, and returns the verdicts and the page's path as text."""
    studies = results.collect(workdir)
    words = frequencies.read_corpus(corpus) if corpus else None
    folder = files.as_path(workdir) / "report"

    def save(name: str, figure: plots.Figure | None) -> str:
        if figure is None:  # An earlier report's would now show other runs.
            for suffix in ("png", "pdf"):
                files.remove(folder / f"{name}.{suffix}")
            return ""
        png = plots.render(figure, "png", dpi=200)
        files.write(folder / f"{name}.png", png)
        files.write(folder / f"{name}.pdf", plots.render(figure, "pdf"))
        return base64.b64encode(png).decode()

    table = results.table(studies)
    sections = [
        {
            **_describe(study, table[table["sweep"] == study.name]),
            "figure": save(study.name, figures.draw(study)),
            "marginals": save(f"{study.name}.marginals", _marginals(study)),
        }
        for study in studies
    ]
    text = frequencies.plot_corpus(words, files.as_path(corpus).name) if words else None
    checks = pd.DataFrame(row for section in sections for row in _check_rows(section))
    tables = {"runs": table, "curves": results.curves(studies), "verdicts": checks}
    for name, frame in tables.items():
        if frame.empty:
            files.remove(folder / f"{name}.csv")
        else:
            files.write(folder / f"{name}.csv", frame.map(_as_text).to_csv(index=False))
    template = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = _number
    page = environment.from_string(template).render(
        title=folder.parent.name,
        sections=sections,
        rule=verdicts.RULE,
        corpus=text and save("corpus.words", text),
    )
    files.write(folder / "index.html", page)
    return "\n".join([*map(_lines, sections), str(folder / "index.html")])


def _describe(study: Study, table: pd.DataFrame) -> dict[str, Any]:
    compared = verdicts.comparisons(study)
    states = collections.Counter(result.state for result in study.results)
    configs = [settings.flatten(result.config) for result in study.results]
    paper = settings.flatten(settings.defaults())
    shared = {
        key: value
        for key, value in configs[0].items()
        if value != paper[key] and all(config[key] == value for config in configs)
    }
    shown = table["evaluator"].isin([*study.sweep.show, ""])
    return {
        "name": study.name,
        "title": study.sweep.title or study.name,
        "claim": study.sweep.claim,
        "verdict": verdicts.verdict(compared) if compared else "",
        "comparisons": compared,
        "states": ", ".join(f"{count} {state}" for state, count in sorted(states.items())),
        "caption": figures.caption(study),
        "copied": {r.point.label: r.copied_queries for r in study.results if r.copied_queries},
        "settings": shared,
        "runs": (table[shown] if shown.any() else table).to_dict("records"),
    }


def _marginals(study: Study) -> plots.Figure | None:
    configs = {point.label: study.at(point)[0].config for point in study.sweep.points}
    skewed = any(config.data.zipf_exponent for config in configs.values())
    return frequencies.plot_marginals(configs, study.sweep.axis) if skewed else None


def _check_rows(section: dict[str, Any]) -> Sequence[dict[str, Any]]:
    return [
        {
            "sweep": section["name"],
            "verdict": section["verdict"],
            "evaluator": check.evaluator,
            "higher": check.higher.name,
            "higher_mean": check.higher.mean,
            "lower": check.lower.name,
            "lower_mean": check.lower.mean,
            "difference": check.difference,
            "interval_low": check.interval[0],
            "interval_high": check.interval[1],
            "outcome": check.outcome,
        }
        for check in section["comparisons"]
    ]


def _lines(section: dict[str, Any]) -> str:
    lines = [f"{section['name']}: {section['verdict'] or 'no claim'} ({section['states']})"]
    for check in section["comparisons"]:
        low, high = map(_number, check.interval)
        lines.append(
            f"  {check.outcome:5} {check.evaluator}: {check.higher} > {check.lower}, "
            f"by {_number(check.difference)} [{low}, {high}]"
        )
    return "\n".join(lines)


def _number(value: Any) -> str:
    return "-" if pd.isna(value) else f"{value:.3f}" if isinstance(value, float) else f"{value:,}"


def _as_text(value: Any) -> Any:
    """Keeps a spreadsheet from running a label as a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value
