"""Finds the faster ways to run a model that give the plain model's numbers.

This is the one place that chooses the CPU's forms of the operations. It leaves out the form of an
edited operation, and any form that gives other numbers. A loss that looks across the batch gives
other numbers if devices share the batch or it is cut into pieces, so it gets the batch whole.
"""

import dataclasses
from collections.abc import Callable

import chex
import haiku as hk
import jax
import numpy as np

from emergent_icl.errors import UserError, log, require
from emergent_icl.models import cpu, ops
from emergent_icl.models.cpu import originals
from emergent_icl.runs import identity
from emergent_icl.tasks.batch import Batch, joined
from emergent_icl.tasks.forward import Model
from emergent_icl.training.checks import inputs
from emergent_icl.training.checks.trial import Trial, forward_pass
from emergent_icl.training.pieces import Pieces
from emergent_icl.training.step import Shortcuts, Trainer

# What an edited model may raise in a form that no longer fits it.
_MISFITS = (TypeError, ValueError, KeyError, AttributeError, IndexError, AssertionError)


def forms_for(platform: str) -> ops.Forms:
    """Returns the faster forms that a platform has, but for those of edited operations."""
    if platform != "cpu":
        return {}
    forms = dict(cpu.FORMS)
    for operation in filter(originals.is_edited, cpu.FORMS):
        del forms[operation]
        _say_plain(operation)
    return forms


def for_training(trial: Trial, platform: str) -> Shortcuts:
    """Returns the shortcuts that hold for a stage's training pass."""
    forms = forms_for(platform)
    shares = _sequences_are_independent(trial)
    pieces = None
    if shares and forms and not trial.uses_average:
        pieces = Pieces.for_model(trial.model)
    if _same_gradient(trial, Shortcuts(forms, shares, pieces)):
        return Shortcuts(forms, shares, pieces)

    require(
        _same_gradient(trial, Shortcuts()),
        "This run's model or loss changes from one call to the next, so it could not be repeated. "
        "Take randomness from the key that your function is given, not from np.random or random.",
    )
    shares = shares and _same_gradient(trial, Shortcuts(shares=True))
    if not shares or not _same_gradient(trial, Shortcuts(shares=True, pieces=pieces)):
        pieces = None
    forms = _agreeing(forms, lambda some: _same_gradient(trial, Shortcuts(some, shares, pieces)))
    return Shortcuts(forms, shares, pieces)


def for_evaluation(model: Model, example: Batch, platform: str) -> ops.Forms:
    """Returns the forms under which a model gives its plain outputs on `example`."""
    candidates = forms_for(platform)
    if not candidates:
        return {}
    shapes = model.layout.shapes
    plain = forward_pass(model, shapes, example, {})(0)

    def agree(forms: ops.Forms) -> bool:
        try:
            outputs = forward_pass(model, shapes, example, forms)(0)
        except _MISFITS:
            return False
        return _difference([outputs], [plain]) <= identity.PARTS[identity.FORWARD_PASS].tolerance

    return _agreeing(candidates, agree)


def _agreeing(forms: ops.Forms, agree: Callable[[ops.Forms], bool]) -> ops.Forms:
    """Returns as many of the forms as agree together, which it finds by halving."""

    def extend(chosen: ops.Forms, candidates: list[Callable]) -> ops.Forms:
        more = {**chosen, **{operation: forms[operation] for operation in candidates}}
        if agree(more):
            return more
        if len(candidates) == 1:
            _say_plain(candidates[0])
            return chosen
        half = len(candidates) // 2
        return extend(extend(chosen, candidates[:half]), candidates[half:])

    return extend({}, list(forms)) if forms else {}


def _say_plain(operation: Callable) -> None:
    name = f"{operation.__module__.rpartition('.')[2]}.{operation.__name__}"
    log(f"{name} differs from its faster form in models/cpu, so the plain one is used.")


def _sequences_are_independent(trial: Trial) -> bool:
    """Whether a sequence's loss is the same, to the last bit, whatever else is in its batch.

    The package's batch norm is left out of the question, since it averages over the devices.
    """
    first, second = trial.batches
    for step in trial.steps:
        expected = trial.plain(first, step, fixed_statistics=True)
        for kept in (0, len(first) - 1):
            index = np.where(
                np.arange(len(first)) == kept, kept, len(first) + np.arange(len(first))
            )
            found = trial.plain(joined([first, second]).rows(index), step, fixed_statistics=True)
            if not _equal(
                (found.losses[kept], found.norms), (expected.losses[kept], expected.norms)
            ):
                return False
    return True


def _same_gradient(trial: Trial, shortcuts: Shortcuts) -> bool:
    """Whether the step, under some shortcuts, gives the plain loss and gradient.

    The plain pass takes a batch that has two sequences twice. With `shares` the step takes the two
    once, which gives the same unless the batch's size or a sequence's place in it matters.
    """
    if shortcuts.pieces:
        pieces = dataclasses.replace(shortcuts.pieces, sequences=1)
        shortcuts = dataclasses.replace(shortcuts, pieces=pieces)
    gradient = inputs.compile_quickly(Trainer(trial.model, shortcuts).gradient)

    def agree(batch: Batch, step: int) -> bool:
        doubled = batch.rows(np.array([0, 1, 0, 1]))
        plain = trial.plain(doubled, step)
        given = batch.rows(slice(2)) if shortcuts.shares else doubled
        loss, gradients, _ = gradient(trial.weights, given, np.int32(step), trial.store)
        if _difference([loss.total], [plain.loss]) > identity.PARTS["loss"].tolerance:
            return False
        return _same_leaves(trial, gradients, plain.gradients)

    try:  # One batch that agrees is enough: the other may have a ReLU whose input rounds to 0.
        return all(any(agree(batch, step) for batch in trial.batches) for step in trial.steps)
    except (*_MISFITS, UserError):
        if shortcuts == Shortcuts():
            raise
        return False


def _same_leaves(trial: Trial, found: hk.Params, plain: hk.Params) -> bool:
    for part, in_encoder in (("gradient", False), ("encoder's gradient", True)):
        difference = _difference(trial.leaves(found, in_encoder), trial.leaves(plain, in_encoder))
        if difference > identity.PARTS[part].tolerance:
            return False
    return True


def _difference(found: chex.ArrayTree, expected: chex.ArrayTree) -> float:
    """Returns the largest relative difference of any array, but for those that are nearly 0."""
    found = [np.nan_to_num(array, posinf=0, neginf=0) for array in jax.tree.leaves(found)]
    expected = [np.nan_to_num(array, posinf=0, neginf=0) for array in jax.tree.leaves(expected)]
    norms = np.array([np.linalg.norm(array) for array in expected])
    apart = np.array([np.linalg.norm(one - other) for one, other in zip(found, expected)])
    return float(np.max(apart / (norms + 1e-3 * norms.max(initial=0) + 1e-30), initial=0))


def _equal(first: chex.ArrayTree, second: chex.ArrayTree) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    return all(np.array_equal(one, other, equal_nan=True) for one, other in pairs)
