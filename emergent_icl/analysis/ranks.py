"""Scores sequence by sequence, and against the rank of the query's class."""

import numpy as np
import pandas as pd

from emergent_icl import plots
from emergent_icl.errors import require
from emergent_icl.tasks.batch import Batch, Score
from emergent_icl.tasks.measures import COPIES, copies_note
from emergent_icl.training import scoring

_BINS = 16
_Z = 1.96  # Standard errors to each side of a 95% interval.


def table(batch: Batch, measures: dict[str, Score]) -> pd.DataFrame:
    """Returns a row for each sequence: the batch's arrays of one number each, then its scores."""
    columns = {name: array for name, array in vars(batch).items() if np.ndim(array) == 1}
    scoring.summarize({"given": measures})  # Raises if the loss is not finite.
    with np.errstate(invalid="ignore"):  # A measure may count none of a sequence's predictions.
        values = {name: score.total / np.float64(score.count) for name, score in measures.items()}
    frame = pd.DataFrame({**columns, **values})
    return frame.astype({"rank": "Int64"}) if "rank" in frame else frame


def plot(scores: pd.DataFrame, title: str) -> plots.Figure:
    """Plots the accuracy, or else the loss, against rank.

    Args:
      scores: The result of `table`.
      title: The name of the sequences.

    Returns:
      A figure of the mean in bins that widen with rank, with 95% intervals.
    """
    measure = "accuracy" if "accuracy" in scores else "loss"
    scores = scores.reindex(columns=["rank", measure, COPIES]).dropna(subset=["rank", measure])
    require(len(scores), f"No query of {title} is of a training class, so none has a rank.")
    rank = scores["rank"].to_numpy(float)
    edges = np.unique(np.geomspace(1, rank.max() + 1, _BINS).round())
    bins = scores.assign(log_rank=np.log(rank)).groupby(np.digitize(rank, edges))
    mean = bins[measure].mean()
    figure, ((ax,),) = plots.panels(1, 1, width=4.6, height=3.2)
    if measure == "accuracy":
        low, high = _wilson_interval(mean, bins.size())
        note = copies_note(scores[COPIES].fillna(0).mean())
        plots.accuracy_axis(ax, f"{title} ({note})" if note else title)
    else:
        low = mean - _Z * bins[measure].sem()
        high = mean + _Z * bins[measure].sem()
        ax.set(title=plots.plain(title), ylabel="Loss")
    middle = np.exp(bins["log_rank"].mean())
    ax.fill_between(middle, low, high, color=plots.COLORS[0], alpha=0.2, lw=0)
    ax.plot(middle, mean, "o-", color=plots.COLORS[0], markersize=4)
    ax.set(xscale="log", xlabel="Rank in training (band: 95% interval)")
    return figure


def _wilson_interval(share: pd.Series, count: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Returns the 95% interval of a share of `count` trials. It stays between 0 and 1."""
    shrinkage = 1 + _Z**2 / count
    centre = (share + _Z**2 / (2 * count)) / shrinkage
    half_width = _Z * np.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2) / shrinkage
    return centre - half_width, centre + half_width
