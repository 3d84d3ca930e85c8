"""Frequency against rank: of the classes that training samples, and of a text's words."""

import collections

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import plots, settings
from emergent_icl.analysis.report import layout, sheets
from emergent_icl.analysis.report.pooling import SeedPool
from emergent_icl.analysis.report.studies import Study
from emergent_icl.data import classes, corpus, sampling
from emergent_icl.data.dataset import Dataset
from emergent_icl.errors import UserError, require
from emergent_icl.storage import files

_ITEMS = 500_000  # How many items are drawn to estimate the classes' frequencies.
_MOST_MARGINALS = 16  # With more different samplers than this, there is no figure.


def sampled_marginal(config: ConfigDict) -> np.ndarray:
    """Returns each training class's share of the items that the sampler draws, by rank."""
    # Which classes are drawn does not depend on what they look like, so no data is read.
    sampler = Dataset.blank(config.data).sampler
    rng = np.random.default_rng(config.seed)
    drawn = sampling.training_sequences(rng, sampler, _ITEMS // sampler.length).classes
    counts = np.bincount(drawn.ravel(), minlength=len(sampler.classes.label))
    return np.asarray(counts)[sampler.classes.training] / np.sum(counts)


def read_corpus(given: files.PathLike) -> list[int]:
    """Counts words, the commonest first. A word is a run of letters, whatever its case."""
    path = files.as_path(given)
    require(path.exists() and not path.is_dir(), f"--corpus={given} is not a file.")
    counts = collections.Counter(corpus.split(corpus.read(path), "bare_words"))
    require(counts, f"--corpus={given} holds no words.")
    return sorted(counts.values(), reverse=True)


def plot_marginals(study: Study) -> plots.Figure | None:
    """Draws the paper's Figure 6a. Returns None unless some point has skewed classes."""
    if not any(pool.values.get("data.zipf_exponent") for pool in study.pools):
        return None
    pools = [pool for pool in layout.ordered(study) if _can_be_sampled(pool)]
    # Points with the same `data` settings, such as those of a search, are drawn once.
    distinct: dict[tuple[object, ...], SeedPool] = {}
    for pool in pools:
        data = tuple(value for key, value in pool.values.items() if key.startswith("data."))
        distinct.setdefault(data, pool)
    if not 0 < len(distinct) <= _MOST_MARGINALS:
        return None
    figure, ((ax,),) = sheets.panels(1, 1, width=3.6, height=2.4)
    labels = [pool.label for pool in distinct.values()]
    styles = layout.styles(labels, in_order=layout.numeric_axis(study) is not None)
    for pool, style in zip(distinct.values(), styles.values()):
        shares = sampled_marginal(settings.restored(pool.values))
        # Rare classes are drawn a few times or never, so ranks are averaged in widening bins.
        starts = np.unique(np.geomspace(1, len(shares) + 1, 40).round().astype(int))
        means = np.add.reduceat(shares, starts[:-1] - 1) / np.diff(starts)
        ranks = np.sqrt(starts[:-1] * (starts[1:] - 1))
        seen = means > 0
        dots = {"marker": style.get("marker") or "o", "markevery": None, "linestyle": ""}
        ax.loglog(ranks[seen], means[seen], **style | dots | {"markersize": 2})
        law = classes.zipf(len(shares), pool.values["data.zipf_exponent"])
        ax.loglog([1, len(law)], law[[0, -1]], color=style["color"], linewidth=0.6)
    ax.minorticks_off()
    ax.set(xlabel="Class rank", ylabel="Share of training items", ylim=(1e-9, 2))
    ax.set_title("Sampled marginals (dots) and Zipf's law (lines)", fontsize=sheets.FONT)
    if len(distinct) > 1:
        sheets.legend(figure, styles.values(), layout.axis_label(study))
    return figure


def _can_be_sampled(pool: SeedPool) -> bool:
    """False for a task without classes, and for a user's kind of sequence that is not loaded."""
    if not any("training_labels" in run.record.get("data", {}) for run in pool.runs):
        return False
    try:
        sampling.check(settings.restored(pool.values).data)
    except UserError:
        return False
    return True


def plot_corpus(counts: list[int], name: str) -> plots.Figure:
    """Draws the paper's Figure 6b, from the word counts of the text called `name`."""
    figure, ((ax,),) = sheets.panels(1, 1, width=3.25, height=2.4)
    ranks = np.arange(1, len(counts) + 1)
    ax.loglog(ranks, np.divide(counts, sum(counts)), color=plots.COLORS[0], label="Words")
    ax.loglog(ranks, classes.zipf(len(counts), 1), "--", color="0.45", label="Zipf exponent 1")
    ax.set(xlabel="Word rank", ylabel="Share of the text")
    ax.set_title(plots.plain(f"{sum(counts):,} words of {name}", 44), fontsize=sheets.FONT)
    ax.legend(frameon=False, fontsize=sheets.SMALL_FONT)
    return figure
