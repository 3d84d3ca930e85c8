"""What a measure is: which way is better, whether it is a main result, and what it is drawn with.

A task declares its measures in `Task.measures`, and a run records them. A *metric* is a key of a
run's metrics: `EVALUATOR/MEASURE`, or a bare name for a result that has no evaluator. Only this
module takes a key apart, and only `_default` says what an undeclared name means.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from emergent_icl.errors import require

TRAINING_LOSS = "train/loss"
# The share of an evaluator's queries that repeat an item of their own context. Such a query can be
# answered by matching an item to itself, so the share is noted beside that evaluator's scores.
COPIES = "copied_queries"

Recorded = Mapping[str, Mapping[str, Any]]  # The `measures` of run.json.


@dataclasses.dataclass(frozen=True)
class Measure:
    """Says how tables and figures should treat one of a task's measures.

    Attributes:
      better: `higher` or `lower`. With None, better is the way that training moves the measure.
      main: A main result is listed in reports and drawn. A detail is shown only when asked for.
      is_accuracy: It is drawn from 0 to 1, against its evaluator's chance level.
      reference_for: This is not the model's score, but another predictor's on the named measure.
        It is drawn as a reference line in that measure's panel.
      family: Measures of one family share a panel of a run's `curves.png`.
      label: Names the predictor of a reference, or the member of a family, in a legend.

    Example:
      >>> declared = {
      ...     "error": Measure(better="lower"),
      ...     "naive_error": Measure(reference_for="error", label="last value"),
      ... }
    """

    better: Literal["higher", "lower"] | None = None
    main: bool = True
    is_accuracy: bool = False
    reference_for: str = ""
    family: str = ""
    label: str = ""

    def __post_init__(self) -> None:
        require(
            self.better in ("higher", "lower", None),
            f"A Measure needs better='higher', 'lower' or None, not {self.better!r}.",
        )


ACCURACY = Measure(better="higher", is_accuracy=True)
LOSS = Measure(better="lower")
DETAIL = Measure(main=False)


@dataclasses.dataclass(frozen=True)
class Metric:
    """One key of a run's metrics.

    Attributes:
      key: Such as `icl/accuracy` or `weight_norm`.
      evaluator: Such as `icl`. It is empty for a result that has no evaluator.
      name: The name of the measure, such as `accuracy`.
      measure: What the task declared of that measure, or else the default.
    """

    key: str
    evaluator: str
    name: str
    measure: Measure

    def sibling(self, name: str) -> str:
        """Returns the key of another measure of the same evaluator."""
        return f"{self.evaluator}/{name}" if self.evaluator else name

    @property
    def copies_key(self) -> str:
        return self.sibling(COPIES)

    @property
    def reference_for(self) -> str:
        """The key of the metric that this one is a reference for, if it is a reference."""
        return self.measure.reference_for and self.sibling(self.measure.reference_for)

    @property
    def is_result(self) -> bool:
        """Whether it is a main result of the model, and so neither a detail nor a reference."""
        return self.measure.main and not self.measure.reference_for

    @property
    def short(self) -> str:
        """The key as users may write it: a bare evaluator stands for its accuracy."""
        return self.evaluator if self.evaluator and self.name == "accuracy" else self.key


def record(declared: Mapping[str, Measure]) -> dict[str, dict[str, Any]]:
    """Turns a task's declarations into what run.json holds under `measures`.

    Args:
      declared: The task's `measures`.

    Returns:
      The fields of each measure, by its name, as JSON values.

    Example:
      >>> record({"error": Measure(better="lower")})["error"]["better"]
      'lower'
    """
    for name, measure in declared.items():
        require(
            isinstance(measure, Measure),
            f"A task's measures[{name!r}] must be a tasks.Measure, not {measure!r}.",
        )
    return {name: dataclasses.asdict(measure) for name, measure in declared.items()}


def describe(keys: Iterable[str], recorded: Recorded | None = None) -> dict[str, Metric]:
    """Says what each of a run's metrics is.

    Args:
      keys: The keys of the run's rows. `step` is passed over.
      recorded: The `measures` of its run.json, if it has any.

    Returns:
      A `Metric` for each key, in the same order.

    Example:
      >>> describe(["step", "markov/kl@bigram"])["markov/kl@bigram"].reference_for
      'markov/kl'
    """
    distinct = dict.fromkeys(key for key in keys if key != "step")
    declared = recorded or {}
    metrics = {}
    for key in distinct:
        evaluator, name = key.split("/", 1) if "/" in key else ("", key)
        if evaluator == "train":
            measure = dataclasses.replace(_default(name), main=False)
        elif evaluator and name in declared:
            measure = Measure(**declared[name])
        else:
            measure = _default(name, beside_accuracy=f"{evaluator}/accuracy" in distinct)
        metrics[key] = Metric(key, evaluator, name, measure)
    return metrics


def full_key(given: str, keys: Collection[str]) -> str:
    """Finds the key that a user means.

    Args:
      given: A key, or a bare evaluator, which stands for its accuracy.
      keys: The keys that have been measured.

    Returns:
      The key. If nothing of that name has been measured, it is `given`.

    Example:
      >>> [full_key(name, ["icl/accuracy", "weight_norm"]) for name in ("icl", "weight_norm")]
      ['icl/accuracy', 'weight_norm']
    """
    accuracy = f"{given}/accuracy"
    return accuracy if accuracy in keys else given


def copies_note(share: float) -> str:
    """Returns the note for a score on queries of which this share are copies.

    >>> [copies_note(share) for share in (0, 0.001, 0.25)]
    ['', 'under 1% copies', '25% copies']
    """
    if not share > 0:
        return ""
    return f"{share:.0%} copies" if share >= 0.01 else "under 1% copies"


def _default(name: str, beside_accuracy: bool = False) -> Measure:
    """Describes a measure by its name alone: a user's, or one of a run of formats 1 to 3."""
    if name == "accuracy":
        return ACCURACY
    scored, _, predictor = name.partition("@")
    family, _, member = scored.partition(".")
    if predictor:
        return Measure(reference_for=scored, label=predictor)
    better: Literal["higher", "lower"] | None = None
    if name.endswith("accuracy"):
        better = "higher"
    elif name.endswith("loss") or name == "kl":
        better = "lower"
    is_detail = name in ("open_accuracy", "from_context", COPIES)
    is_detail |= name == "loss" and beside_accuracy
    return Measure(better, main=not is_detail, family=family if member else "", label=member)
