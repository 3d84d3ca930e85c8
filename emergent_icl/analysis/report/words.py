"""How metrics, settings and values are named in a report. A user's own names are kept."""

import math
import re

from emergent_icl import plots, settings
from emergent_icl.tasks.measures import Metric

_SETTINGS = {
    "data.p_bursty": "Burstiness",
    "data.p_relabel": "Share relabelled",
    "data.num_classes": "Training classes",
    "data.num_labels": "Labels",
    "data.path": "Data",
    "init_seed": "Seed of the first weights",
}


def title(metric: Metric) -> str:
    """Returns the title of a metric's panel: its evaluator, or its own name if it has none."""
    return plots.readable(metric.evaluator or metric.name)


def measure(metric: Metric) -> str:
    """Returns the label of a metric's axis."""
    family = metric.measure.family
    if family and plots.readable(family) != family:
        return f"{plots.readable(family)}: {metric.measure.label}"
    return plots.readable(metric.name)


def setting(key: str) -> str:
    """Puts one of the package's settings into words. A user's setting keeps its key.

    >>> [setting(key) for key in ("data.p_bursty", "optimizer.learning_rate", "data.ood_share")]
    ['Burstiness', 'Learning rate', 'data.ood_share']
    """
    if key not in settings.SETTINGS or not settings.SETTINGS[key].built_in:
        return key
    return _SETTINGS.get(key, key.rpartition(".")[2].replace("_", " ").capitalize())


def label(point: str) -> str:
    """Puts into words the settings in a point's label.

    >>> label("data.p_bursty=0.5, my_variant")
    'Burstiness 0.5, my_variant'
    """

    def in_words(match: re.Match[str]) -> str:
        return match[0] if setting(match[1]) == match[1] else f"{setting(match[1])} "

    return re.sub(r"([\w.]+)=", in_words, point)


def value(item: object) -> str:
    """Writes a setting's value exactly.

    >>> [value(item) for item in (12800, 0.5, 1.0, 0.1234567, True, "gru")]
    ['12,800', '0.5', '1', '0.1234567', 'True', 'gru']
    """
    if type(item) is int:
        return f"{item:,}"
    return str(item).removesuffix(".0") if isinstance(item, float) else str(item)


def score(number: float) -> str:
    """Writes a score to three decimals, or to two digits if it is very small.

    >>> [score(number) for number in (0.5, 0.00123, math.nan)]
    ['0.500', '0.0012', '-']
    """
    if math.isnan(number):
        return "-"
    return f"{number:.3f}" if not number or abs(number) >= 0.01 else f"{number:.2g}"


def noted(text: str, *notes: str) -> str:
    """Adds the notes that are not empty, in brackets."""
    joined = "; ".join(note for note in notes if note)
    return f"{text} ({joined})" if joined else text
