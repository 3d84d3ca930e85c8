"""Raises what would stop a sweep part-way, or mix unlike runs in it."""

import collections
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import UserError, require
from emergent_icl.runs import arrays, directory
from emergent_icl.runs.directory import RunDir
from emergent_icl.settings import stages
from emergent_icl.storage import files
from emergent_icl.training import costs, warm_start
from emergent_icl.training.checks import resuming
from emergent_icl.training.devices import Stores
from emergent_icl.training.setup import Resources, Setup
from emergent_icl.training.sweeps import Plan


class Needs(NamedTuple):
    """What one run of a point takes.

    Attributes:
      data_bytes: Of its data, which the runs of a stack share.
      training_bytes: Beside the data.
      flops: Of a step.
      shapes: A digest of its components and its arrays' shapes. Only runs with the same one can
        share a stack.
    """

    data_bytes: int
    training_bytes: int
    flops: float
    shapes: str


def check_directory(root: files.Path, plans: Sequence[Plan]) -> None:
    """Refuses a work directory that holds something else, or runs of other settings."""
    directory.require_empty(root, unless="sweeps")
    for planned in {m.folder: m for plan in plans for m in plan.members}.values():
        run = RunDir(root / planned.folder)
        steps = planned.point_config.steps
        if run.state(steps) == "finished":  # Another sweep may have taken it further.
            holder = f"{run.path} holds a run"
            directory.require_same_config(run.config(), planned.config, holder, run.record(), steps)
        elif run.path.exists():
            run.require_compatible(planned.config)


def check_runs(root: files.Path, plans: Sequence[Plan], resources: Resources) -> dict[str, Needs]:
    """Prepares each point once, and compares it with the runs that it has.

    Returns:
      Each point's needs, by its folder.
    """
    alike = collections.defaultdict(list)
    for plan in plans:
        for planned in plan.members:
            alike[planned.point_folder, repr(planned.seed_values)].append(planned)
    needs = {}
    tried_components = set()
    for group in alike.values():
        runs = [run for planned in group if (run := RunDir(root / planned.folder)).exists()]
        config = group[0].config
        try:
            own = Resources(resources.devices, resources.memo, Stores(), resources.checked)
            setup = Setup(config, own, is_new=not runs)
            if config.init_from and len(runs) < len(group):
                _check_origin(setup, runs)
            if not runs and _components(config) not in tried_components:
                setup.checks.shortcuts()  # It calls every function of the user's.
            tried_components.add(_components(config))
        except UserError as error:
            raise UserError(f"Point {group[0].point.label}: {error}") from None
        for run in runs:
            resuming.require_same(setup, run)
        needs[group[0].point_folder] = _needs(setup)
    return needs


def _components(config: ConfigDict) -> str:
    """Lists the names of the code that a run uses: its task, core, hooks and so on."""
    selectors = [key for key, one in settings.SETTINGS.items() if isinstance(one.choices, Mapping)]
    keys = [*selectors, "data.mix", "evaluators"]
    return repr([[staged[key] for key in keys] for staged in stages.configs(config).values()])


def _needs(setup: Setup) -> Needs:
    model = setup.model
    shapes = jax.tree.map(np.shape, (model.layout.shapes, model.store, model.example))
    described = (
        shapes,
        setup.config.batch_size,
        setup.config.model.dtype,
        _components(setup.config),
    )
    return Needs(
        data_bytes=sum(array.nbytes for array in jax.tree.leaves(model.store)),
        training_bytes=costs.memory(model),
        flops=costs.flops(model),
        shapes=hashlib.sha256(repr(described).encode()).hexdigest(),
    )


def _check_origin(setup: Setup, runs: Sequence[RunDir]) -> None:
    """The run that a point starts from may have trained on since its first seeds took from it."""
    _, origin = warm_start.inherit(setup.model, arrays.zeros(setup.model.layout.shapes))
    for run in runs:
        before = run.record()["origin"]
        require(
            before["digest"] == origin["digest"],
            f"{run.path} started from step {before['step']} of {before['path']}, whose weights "
            f"(now of step {origin['step']}) have changed since. Use another --workdir, with "
            "init_step set.",
        )
