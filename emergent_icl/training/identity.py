"""Digests of what a config computes, whatever the code that computes it looks like.

They tell whether a user's file has changed under a run, and whether two points of a sweep differ.
Samplers are known by what they draw, and JAX functions by the operations that they trace to.
"""

import functools
import hashlib
import importlib.metadata
import pathlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import emergent_icl
from emergent_icl.errors import UserError, tell
from emergent_icl.models import network
from emergent_icl.runs.directory import RunDir
from emergent_icl.tasks import hooks, objectives
from emergent_icl.tasks.task import Exam, Task
from emergent_icl.training.devices import Devices
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.optimizer import Rate
from emergent_icl.training.stages import Stage
from emergent_icl.training.step import Trainer

_TOKENS = 2**15  # About how many each sampler is asked for.
_SEEDLESS = 2**32  # Seeds the probes, which so are the same for every seed of a point.


def has_users_model(config: ConfigDict) -> bool:
    """Whether a function from outside the package runs on the device."""
    homes = [getattr(getattr(f, "func", f), "__module__", "") for f in functions(config)[:2]]
    built_in = all(home.startswith("emergent_icl.models.") for home in homes)
    return bool(config.hooks or config.metrics or config.loss != "cross_entropy" or not built_in)


def functions(config: ConfigDict) -> tuple[Any, ...]:
    """Returns the functions that the config names now. A notebook may replace them."""
    layers = (hooks.HOOKS.get(name, {}) for name in config.hooks)
    return (
        network.CORES.get(config.model.core),
        network.ENCODERS.get(config.model.encoder),
        objectives.LOSSES.get(config.loss),
        *map(objectives.METRICS.get, config.metrics),
        *(entry for layer in layers if isinstance(layer, Mapping) for entry in layer.items()),
    )


def sequences(task: Task, effort: int = 1) -> str:
    return of_arrays(task.sample(np.random.default_rng(_SEEDLESS), effort * _count(task)))


def questions(task: Task, exams: Iterable[Exam]) -> dict[str, str]:
    found = {}
    for name in (exam.name for exam in exams):
        exam = task.exam(np.random.default_rng(_SEEDLESS), name, _count(task) // 8 + 1)
        found[f"evaluator {name}"] = of_arrays((exam.batch, exam.answers, exam.rule))
    return found


def model(task: Task, exams: Sequence[Exam]) -> str:
    """Covers the initial weights, the step and the scoring."""
    trainer, weights = Trainer(task, platform="tpu"), task.network.shapes
    rng, store = np.random.default_rng(_SEEDLESS), task.store
    state = jax.eval_shape(trainer.start, weights)
    batch = task.sample(rng, task.config.batch_size)
    traces = [
        _trace(trainer.init, 0, weights.statistics),
        _trace(trainer.step, state, store, Rate(0.0, 0.0), batch),
    ]
    if exams:
        exam = task.exam(rng, exams[0].name, 2)
        measure = Scorer(task, Devices.each()[0]).measure_share
        traces.append(_trace(measure, weights, (store, 0), (exam.batch, exam.answers, None)))
    return of_arrays(traces)


def of(stages: Sequence[Stage], exams: Sequence[Exam]) -> dict[str, Any]:
    """Returns what a run records. The model of the package's own parts follows from the config."""
    parts = questions(stages[0].task, exams)
    for stage in stages:
        suffix = f" after step {stage.start}" if stage.start else ""
        parts[f"training sequences{suffix}"] = sequences(stage.task)
        if has_users_model(stage.task.config):
            parts[f"model, hooks, loss or metrics{suffix}"] = model(stage.task, exams)
    return {"under": _environment(), "streams": _streams(), "digests": parts}


def require_same(run: RunDir, current: dict[str, Any], reached: int) -> None:
    """Refuses to go on with, or to count, a run whose code now computes something else."""
    saved = run.record().get("computation")
    if saved is None:  # Format 1.
        return
    for part, digest in saved["digests"].items():
        start = re.search(r" after step (\d+)$", part)
        if current["digests"].get(part, digest) == digest or (start and int(start[1]) >= reached):
            continue
        if not comparable(saved, current, part):
            tell(f"The libraries have changed since {run.path} began, so its {part} is unchecked.")
            continue
        raise UserError(
            f"{run.path} holds a run whose code computed something else: its {part} changed, "
            "though its settings did not. Undo the edit, or use another --workdir."
        )


def comparable(first: dict[str, Any], second: dict[str, Any], part: str) -> bool:
    """Programs change with any library, and draws only with NumPy's random streams."""
    basis = "under" if part.startswith("model") else "streams"
    return first.get(basis) == second.get(basis)


def _count(task: Task) -> int:
    return max(64, _TOKENS // task.network.example.labels.shape[1])


def _trace(function: Callable[..., Any], *arguments: Any) -> str:
    """The program as it is lowered, which is without what feeds no result, and without names."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",))
    return of_arrays(re.sub(r"@[\w.]+", "@", lowered.as_text()).encode())


def of_arrays(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:16]


@functools.cache
def _streams() -> str:
    rng = np.random.default_rng(0)
    draws = [rng.integers(99, size=9), rng.random(9), rng.normal(size=9), rng.permutation(9)]
    return of_arrays([*draws, rng.choice(3, 9, p=[0.2, 0.3, 0.5]), rng.dirichlet([1, 1])])


@functools.cache
def _environment() -> str:
    root = pathlib.Path(emergent_icl.__file__).parent
    rooms = ("data", "models", "tasks", "training")
    code = [path.read_bytes() for room in rooms for path in sorted((root / room).glob("*.py"))]
    libraries = ("jax", "dm-haiku", "optax", "numpy")
    return of_arrays([*map(importlib.metadata.version, libraries), *code])
