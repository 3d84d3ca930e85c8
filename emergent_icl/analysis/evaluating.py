"""Scores a loaded run's weights, and says what a reader of the scores should know."""

from collections.abc import Callable, Mapping, Sequence

import jax

from emergent_icl.errors import log
from emergent_icl.models.network import Weights
from emergent_icl.runs.saved import Saved
from emergent_icl.tasks.draws import Exam
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.tasks.measures import COPIES
from emergent_icl.training.checks import resuming
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.scoring import Scores


def scores(
    scorer: Scorer, weights: Weights, step: int, exams: Sequence[Exam], hooks: Hooks | None
) -> Scores:
    """Returns each sequence's scores, by evaluator and measure."""
    if hooks:
        return scorer.with_hooks(weights, step, exams, hooks)
    wait = scorer.start(weights, step, exams)
    return wait()


def mention_copies(found: Scores, mention: Callable[[str], None]) -> None:
    """Says which evaluators have queries that can be answered by matching an item to itself."""
    for name, measures in found.items():
        if COPIES in measures:
            share = measures[COPIES].mean()
            mention(f"In {share:.0%} of the {name} sequences, the context shows the query itself.")


def compare(recorded: Mapping[str, float], found: Mapping[str, float], run: Saved) -> None:
    """Says which of a run's recorded metrics the present code does not repeat."""
    keys = resuming.unrepeated(recorded, found, run.record, run.config, jax.default_backend())
    if keys:
        changes = ", ".join(f"{k} was {recorded[k]:.4g} and is {found[k]:.4g}" for k in keys)
        log(f"This no longer repeats the run's own evaluation: {changes}.")
