"""The metrics of any runs as one DataFrame."""

import pandas as pd

from emergent_icl.analysis.report import results, studies
from emergent_icl.errors import require
from emergent_icl.storage import files
from emergent_icl.tasks import measures


def table(*paths: files.PathLike) -> pd.DataFrame:
    """Reads the metrics of many runs. It needs no checkpoint, plugin or data.

    Args:
      *paths: Runs, sweeps, folders of them, and exported files.

    Returns:
      A row for each run and step. The columns are `run` (its path), `point` (equal for runs that
      differ only in their seed), `state`, `seed`, each setting that differs, `step`, and each
      metric. A metric is NaN at steps where it was not measured.

    Example:
      frame = emergent_icl.table("runs/grid")
      frame.groupby(["data.p_bursty", "step"])["icl/accuracy"].mean()
    """
    require(paths, "table needs the path of a run, a sweep, a folder of them or an exported file.")
    runs = studies.read_runs(paths)
    setting_keys = ["seed", *results.differing(runs)]
    study = studies.of_runs(runs, "run")
    lines = []
    for pool in study.pools:
        for run in pool.runs:
            about: dict[str, object] = {"run": run.folder, "point": pool.label, "state": run.state}
            about |= {key: run.values.get(key) for key in setting_keys}
            lines += [about | row for row in run.rows]
    leading = ["run", "point", "state", *setting_keys, "step"]
    metrics = {key: metric for run in study.runs for key, metric in run.metrics.items()}
    frame = pd.DataFrame(lines, columns=[*leading, *metrics], dtype=object)
    frame = frame.astype(dict.fromkeys(metrics, float))
    for key in leading:
        if not any(isinstance(value, str) for value in frame[key].unique()):
            frame[key] = frame[key].infer_objects()
    for key, metric in metrics.items():
        if metric.name == measures.COPIES:  # An evaluator reports no share if it has no copies.
            siblings = [other for other in metrics if metrics[other].evaluator == metric.evaluator]
            evaluated = frame[siblings].notna().any(axis=1)
            frame.loc[evaluated & frame[key].isna(), key] = 0.0
    return frame
