"""Writes a work directory's figures, tables, verdicts and web page."""

import base64
import dataclasses
import importlib.resources
import math
from collections.abc import Iterator, Sequence

import jinja2

from emergent_icl import plots, settings
from emergent_icl.analysis.report import (
    crossings,
    figures,
    frequencies,
    layout,
    outcomes,
    results,
    studies,
    tables,
    verdicts,
    words,
)
from emergent_icl.analysis.report.sheets import Sheet
from emergent_icl.analysis.report.studies import Study
from emergent_icl.storage import files
from emergent_icl.tasks import measures

_MOST_LISTED = 8  # The most metrics that a note names as not shown.


@dataclasses.dataclass(frozen=True)
class Section:
    """What the page says of one study.

    Attributes:
      figures: Each kind of figure, as a PNG in base 64. It is empty if the study has none.
      not_shown: A note that names the main results which the figures leave out.
    """

    study: Study
    title: str
    verdict: str
    figures: dict[str, str]
    not_shown: str
    checks: list[tables.Line]
    points: list[tables.Line]
    runs: list[tables.Line]
    settings: list[tables.Line]


def write(workdir: files.PathLike, corpus: files.PathLike = "", metrics: Sequence[str] = ()) -> str:
    """Fills WORKDIR/report with figures, tables and a web page.

    Args:
      workdir: A run, a sweep or a folder of runs.
      corpus: A text whose word frequencies to plot as well.
      metrics: The metrics to show, such as `icl` or `markov/kl`. By default each sweep chooses.

    Returns:
      The verdicts and the page's path, as text to print.

    Example:
      print(write("runs/sweeps", metrics=["icl", "train/loss"]))
    """
    found = [dataclasses.replace(study, requested=metrics) for study in studies.collect(workdir)]
    for name in metrics:
        studies.require_measured(found, name)
    word_counts = frequencies.read_corpus(corpus) if corpus else None
    folder = files.as_path(workdir) / "report"
    varied = [key for study in found for key in study.varied]
    differing = results.differing([run for study in found for run in study.runs])
    setting_keys = list(dict.fromkeys(varied + differing))
    sections = [_section(study, folder, setting_keys) for study in found]
    _write_tables(folder, sections, setting_keys)
    corpus_png = ""
    if word_counts:
        figure = frequencies.plot_corpus(word_counts, files.as_path(corpus).name)
        corpus_png = _save(folder, "corpus.words", figure)

    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["score"] = words.score
    page = environment.from_string(template).render(
        title=folder.parent.name, sections=sections, corpus=corpus_png
    )
    files.write(folder / "index.html", plots.printable(page))
    lines = [line for section in sections for line in _printed_lines(section)]
    return plots.printable("\n".join([*lines, str(folder / "index.html")]))


def _write_tables(folder: files.Path, sections: Sequence[Section], keys: Sequence[str]) -> None:
    found = [section.study for section in sections]
    texts = {
        "runs": tables.as_csv([line for section in sections for line in section.runs]),
        "curves": tables.curves_csv(found, keys),
        "verdicts": tables.as_csv([line for study in found for line in tables.check_lines(study)]),
    }
    for study in found:
        texts[f"{study.name}.final"] = tables.as_csv(list(tables.final_lines(study)))
    for name, text in texts.items():
        if text:
            files.write(folder / f"{name}.csv", text)
        else:
            files.remove(folder / f"{name}.csv")


def _write_figures(study: Study, folder: files.Path) -> dict[str, str]:
    """Saves a study's figures. NAME.png is its bars, or its phase diagram, or else its curves."""
    drawn: dict[str, Sheet | plots.Figure | None] = {
        "bars": outcomes.bars(study) if study.sweep.bars else None,
        "phases": None if study.sweep.bars else outcomes.phases(study),
        "curves": figures.draw(study),
        "aligned": figures.aligned(study),
        "trend": outcomes.trend(study),
        "marginals": frequencies.plot_marginals(study),
    }
    main = next((kind for kind in ("bars", "phases") if drawn[kind]), "curves")
    names = {kind: f"{study.name}.{kind}" for kind in drawn}
    _remove(folder, names[main])
    names[main] = study.name
    return {kind: _save(folder, names[kind], figure) for kind, figure in drawn.items()}


def _save(folder: files.Path, name: str, drawn: Sheet | plots.Figure | None) -> str:
    """Writes NAME.png and NAME.pdf, and returns the PNG in base 64."""
    if not drawn:
        _remove(folder, name)
        return ""
    figure = drawn.figure() if isinstance(drawn, Sheet) else drawn
    pages = drawn.pages(figure) if isinstance(drawn, Sheet) else [figure]
    engine = figure.get_layout_engine()
    if engine:  # Lay the figure out once, and not again for each format.
        engine.execute(figure)
        figure.set_layout_engine("none")
    png = plots.render(figure, "png", dpi=250)
    files.write(folder / f"{name}.png", png)
    files.write(folder / f"{name}.pdf", plots.render_pages(pages))
    return base64.b64encode(png).decode()


def _remove(folder: files.Path, name: str) -> None:
    """Removes an earlier report's figure, which no longer describes these runs."""
    for suffix in ("png", "pdf"):
        files.remove(folder / f"{name}.{suffix}")


def _section(study: Study, folder: files.Path, setting_keys: Sequence[str]) -> Section:
    return Section(
        study,
        title=layout.heading(study),
        verdict=verdicts.verdict(study),
        figures=_write_figures(study, folder),
        not_shown=_not_shown(study),
        checks=[_check_line(check) for check in verdicts.comparisons(study)],
        points=list(_point_lines(study)),
        runs=list(tables.run_lines(study, setting_keys)),
        settings=list(_setting_lines(study)),
    )


def _not_shown(study: Study) -> str:
    names = [study.metrics[key].short for key in study.main_results if key not in study.shown]
    if len(names) > _MOST_LISTED:
        names[_MOST_LISTED:] = [f"and {len(names) - _MOST_LISTED} more"]
    return f"Measured, and shown if named in --metrics: {', '.join(names)}." if names else ""


def _check_line(check: verdicts.Comparison) -> tables.Line:
    low, high = check.interval
    return {
        "Metric": str(check.crossing or check.evaluator),
        "Should be higher (seeds)": str(check.higher),
        "Should be lower (seeds)": str(check.lower),
        "By": check.amount,
        "90% interval": words.noted(f"[{words.score(low)}, {words.score(high)}]", check.remark),
        "Margin": f"{100 * check.margin:g}%" if check.crossing else f"{check.margin:g}",
        "Check": check.outcome,
    }


def _point_lines(study: Study) -> Iterator[tables.Line]:
    timed = crossings.checked(study)
    with_published = {
        key
        for key in study.shown
        if any(not math.isnan(study.published(pool, key)) for pool in study.pools)
    }
    for pool in layout.ordered(study):
        finished = sum(run.state == "finished" for run in pool.runs)
        line: tables.Line = {
            "Point": pool.label,
            "Finished seeds": words.noted(str(finished), pool.diverged),
        }
        for key in study.shown:
            name = study.metrics[key].short
            copies = measures.copies_note(pool.copies(key))
            line[name] = words.noted(words.score(pool.mean(key)), copies)
            if key in with_published:
                published = study.published(pool, key)
                line[f"{name}, published"] = "-" if math.isnan(published) else f"{published:g}"
        for crossing in timed:
            bounds = map(crossing.bounds, pool.having(crossing.key))
            line[str(crossing)] = "; ".join(crossings.text(*bound) for bound in bounds)
        yield line


def _setting_lines(study: Study) -> Iterator[tables.Line]:
    """Yields the key, values and help of the user's own settings and of those that were set."""
    declared: dict[str, dict[str, str]] = {}
    for run in study.runs:
        declared |= run.record.get("settings", {})
    for key in dict.fromkeys(key for run in study.runs for key in run.values if key != "seed"):
        values = list(dict.fromkeys(run.values[key] for run in study.runs if key in run.values))
        known = settings.SETTINGS.get(key)
        if key in declared:
            meaning = declared[key]["help"]
        elif known is None:
            meaning = ""
        elif values != [known.default]:
            meaning = known.help
        else:
            continue
        text = " | ".join(map(words.value, values))
        yield {"Setting": key, "Values": text, "Meaning": meaning.replace("`", "")}


def _printed_lines(section: Section) -> Iterator[str]:
    study = section.study
    yield f"{study.name}: {section.verdict} ({study.states})"
    if study.departed:
        yield f"  {study.departed}"
    for pool in study.pools:
        if pool.variant:
            yield f"  Kept apart by its data or code: {pool.label}"
    for check in section.checks:
        metric, higher, lower, amount, interval, _, outcome = check.values()
        yield f"  {outcome:5}  {metric}: {higher} > {lower}, by {amount} {interval}"
