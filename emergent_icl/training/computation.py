"""Digests of what a config computes, whatever the code that computes it looks like.

Samplers are known by what they draw, and JAX functions by the operations that they trace to.
`runs.identity` compares them.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import emergent_icl
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.runs import migrations
from emergent_icl.runs.identity import MODEL, SCORING, STEP, part_name
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.draws import BLOCK_STEPS, Exam
from emergent_icl.tasks.forward import PLAIN, Model
from emergent_icl.training import optimizer
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.step import Constants, Trainer

_TOKENS = 2**15  # About how many each sampler is asked for.
_FLAGS = ("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable")


def of(stages: Mapping[int, tuple[Model, Scorer]], exams: Sequence[Exam], former: int = 0) -> Any:
    """Returns what a run records, given each stage's model and scorer.

    `former` is how many sequences an earlier format drew, to compare with a run of that.
    """
    first = stages[0][0]
    count = former or max(64, _TOKENS // first.layout.activations["tokens"][0])
    digests = of_samplers(stages, exams, count, bool(former))
    shown = first.task.show(first.example).batch
    example = {name: _type(array) for name, array in vars(shown).items()}
    # A run's own evaluators would make these depend on its seed.
    asked = [Exam.of(first.task, e.name, draws.probe(first.task, e.name, 64)) for e in exams[:1]]
    for start, (model, scorer) in stages.items():
        digests[part_name(MODEL, start)] = _forward(scorer.model, first.layout.shapes, example)
        step, scoring = _training(model, scorer, asked)
        digests |= {part_name(STEP, start): step, part_name(SCORING, start): scoring}
    under = {"under": _environment(), "streams": _streams()}
    return {**under, "draws": count, "example": example, "digests": digests}


def of_samplers(
    stages: Mapping[int, tuple[Model, Scorer]], exams: Sequence[Exam], count: int, former: bool
) -> dict[str, str]:
    task, digests = stages[0][0].task, {}
    for name in (exam.name for exam in exams):
        drawn = draws.probe(task, name, count // 8 + 1)
        asked = Exam.of(task, name, drawn).batch
        # The last bits of a reference predictor may differ between processors.
        exact = [array for array in jax.tree.leaves(asked) if array.dtype.kind != "f"]
        digests[f"evaluator {name}"] = _digest((drawn, exact, task.chance(name, asked)))
        if former:
            digests[f"{migrations.ASKED} {name}"] = _digest(migrations.asked(task, name, drawn))
    for start, (model, _) in stages.items():
        sequences = draws.probe(model.task, "train", count)
        digests[part_name("training sequences", start)] = _digest(sequences)
    return digests


def of_loaded(model: Model, weights: Weights, start: int, saved: Mapping[str, Any]) -> Any:
    """Returns as much as can be known without the data: the forward pass of one stage."""
    if saved.get("under") != _environment():
        return {"digests": {}}
    digests = {part_name(MODEL, start): _forward(model, weights, saved["example"])}
    return {"under": _environment(), "digests": digests}


def _forward(model: Model, weights: Weights, example: Mapping[str, Any]) -> str:
    arrays = {name: typed and jax.ShapeDtypeStruct(*typed) for name, typed in example.items()}

    def forward(weights: Weights, batch: Batch, step: Any) -> jax.Array:
        return model(weights, batch, step, Mode(platform=PLAIN)).outputs

    return _trace(forward, weights, Batch(**arrays), 0)[0]


def _training(model: Model, scorer: Scorer, exams: Sequence[Exam]) -> tuple[str, str]:
    """Digests the first weights, schedule, step and measures, and then the scores made of those."""
    trainer, config = Trainer(model, platform=PLAIN), model.task.config

    def everything(seed: Any, batch: Batch, store: Any, step: Any, asked: list[Batch]) -> Any:
        state = trainer.init(seed, batch, store)._replace(step=step)
        rates = optimizer.rates(config, step + jnp.arange(BLOCK_STEPS))
        state = trainer.step(state, Constants(store, seed, rates, None), batch)
        return state, [
            scorer.measure(state.weights, (store, step), one, None, PLAIN) for one in asked
        ]

    asked = [jax.tree.map(_exact, exam.batch) for exam in exams]
    batch = draws.probe(model.task, "train", config.batch_size)
    program, (_, measures) = _trace(everything, 0, batch, model.store, 0, asked)
    reported = [
        scorer.scores(Exam(exam.name, one), *jax.tree.map(_ramp, measured))
        for exam, one, measured in zip(exams, asked, measures)
    ]
    return program, _digest(jax.tree.map(np.float32, reported))


def _exact(array: np.ndarray) -> np.ndarray:
    return _ramp(array) if array.dtype.kind == "f" else array


def _ramp(like: Any) -> np.ndarray:
    """Stands for a measure, so that what the host makes of it is digested too."""
    dtype = np.float64 if jnp.issubdtype(like.dtype, jnp.floating) else like.dtype
    return np.resize(np.arange(1, 8), like.shape).astype(dtype)


def _type(array: Any) -> Any:
    return None if array is None else [list(array.shape), str(array.dtype)]


def _trace(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    """Digests the lowered program, without names or dead code. Also returns its results' types."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",))
    return _digest(re.sub(r"@[\w.]+", "@", lowered.as_text()).encode()), lowered.out_info


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:16]


@functools.cache
def _streams() -> str:
    rng = np.random.default_rng(0)
    draws = [rng.integers(99, size=9), rng.random(9), rng.normal(size=9), rng.permutation(9)]
    return _digest([*draws, rng.choice(3, 9, p=[0.2, 0.3, 0.5]), rng.dirichlet([1, 1])])


def _environment() -> str:
    """All that shapes a program, beside the code."""
    flags = [getattr(jax.config, f"jax_{name}") for name in _FLAGS]
    releases = [module.__version__ for module in (emergent_icl, jax, hk, optax, np)]
    return _digest([*releases, repr(flags)])
