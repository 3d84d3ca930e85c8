"""Which parts of a model cause an output: activation patching, and direct attribution.

Shapes: B sequences, H heads, S tokens, K width of a head, D width.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import tqdm.auto

from emergent_icl.analysis.heads import layers
from emergent_icl.errors import naming_users_code, require
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.models.ops import EPSILON
from emergent_icl.tasks import indices
from emergent_icl.tasks.batch import LAST, Batch, Targets
from emergent_icl.tasks.forward import Model, Pass

Metric = Callable[[jax.Array], Any]  # Of outputs shaped as `Run.logits` gives them.
_AXES = ("layer", "head", "token")


def patch(
    model: Model,
    weights: Weights,
    step: int,
    kept: Mapping[str, np.ndarray],
    source: Batch,
    target: Batch,
    by: Sequence[str],
    metric: Metric | None,
) -> pd.DataFrame:
    """Runs `target` once for each cell of `by`, with the activations `kept` from `source` there."""
    shape = next(iter(kept.values())).shape
    sizes = {"layer": len(kept), "head": shape[1] if len(shape) == 4 else 0, "token": shape[-2]}
    possible = [axis for axis in _AXES if sizes[axis]]
    require(set(by) <= set(possible), f"by={tuple(by)} must name some of: {', '.join(possible)}.")
    wanted = model.task.targets(source, training=False)

    @indices.jit_with_checks
    def score(weights: Weights, batch: Batch, kept: Any, cell: Mapping[str, Any]) -> jax.Array:
        def hook(place: int, name: str) -> Any:
            where = cell["layer"][place] & cell["token"][:, None]
            where = where & cell["head"][:, None, None] if sizes["head"] else where
            return lambda x: jnp.where(where, kept[name], x)

        hooks = {name: hook(place, name) for place, name in enumerate(names)}
        done = model(weights, batch, step, Mode(), hooks)
        if metric:
            return _measured(metric, done._replace(targets=wanted))
        return _mean(model.task.loss(done.outputs, wanted.values), wanted)

    def masks(chosen: Mapping[str, int]) -> dict[str, np.ndarray]:
        every = {axis: np.ones(size, bool) for axis, size in sizes.items()}
        return every | {axis: np.arange(sizes[axis]) == at for axis, at in chosen.items()}

    names, axes = list(kept), [axis for axis in _AXES if axis in by]
    weights, target, kept = jax.device_put((weights, target, dict(kept)))
    clean, corrupt = (score(weights, b, kept, masks({"layer": -1})) for b in (source, target))
    cells = [dict(zip(axes, at)) for at in itertools.product(*(range(sizes[a]) for a in axes))]
    shown = tqdm.auto.tqdm(cells, "Patching", leave=False, disable=None)
    table = pd.DataFrame(cells, index=range(len(cells)))
    table["metric"] = [float(score(weights, target, kept, masks(cell))) for cell in shown]
    require(clean != corrupt, "The source and the target score alike, so nothing can be recovered.")
    table["recovered"] = (table["metric"] - float(corrupt)) / float(clean - corrupt)
    return table.assign(layer=np.take(layers(names), table["layer"])) if "layer" in by else table


def attribute(
    model: Model, weights: Weights, step: int, batch: Batch, metric: Metric | None
) -> pd.DataFrame:
    """Splits a linear function of the outputs among all that adds to the residual stream."""
    params, config = weights.params, model.task.config
    numbers = range(config.model.layers)
    require(
        all(f"layer{layer}/output" in params for layer in numbers),
        f"Attribution needs a transformer, and this run's core is {config.model.core}.",
    )

    def value(final: Any) -> tuple[jax.Array, Any]:
        hooks = {"layer0/query_input": lambda x: x, "final": final}
        done = model(weights, batch, step, Mode(), hooks)
        return _measured(metric, done) if metric else _right_output(done), done.view.activations

    @indices.jit_with_checks
    def shares() -> tuple[Any, Any]:
        total, seen = value(lambda x: x)
        # The read-out is affine, so its value at 0 and its slope are all there is to it.
        blank = jnp.zeros_like(seen["final"])
        (constant, _), slope = jax.value_and_grad(lambda f: value(lambda _: f), has_aux=True)(blank)
        if config.model.norms:  # Each part is scaled as the whole was.
            norm, whole = params["final_norm"], seen[f"layer{numbers[-1]}/output"]
            constant += (slope * norm["offset"]).sum()
            slope *= norm["scale"] * jax.lax.rsqrt(whole.var(-1, keepdims=True) + EPSILON)
            slope -= slope.mean(-1, keepdims=True)
        parts = [(slope * seen["layer0/query_input"]).sum()]
        for layer in numbers:
            heads, out = seen[f"layer{layer}/heads"], params[f"layer{layer}/output"]
            writes = out["weight"].reshape(heads.shape[1], heads.shape[3], -1)
            parts += [*jnp.einsum("bhsk,hkd,bsd->h", heads, writes, slope)]
            constant += (slope * out.get("bias", 0)).sum()
            if mlp := params.get(f"layer{layer}/mlp_out"):
                added = seen[f"layer{layer}/mlp"] @ mlp["weight"] + mlp.get("bias", 0)
                parts.append((slope * added).sum())
        return total, jnp.stack([*parts, constant])

    rows: list[tuple[str, Any, Any]] = [("embedding", None, None)]
    for layer in numbers:
        rows += [("head", layer, head) for head in range(config.model.heads)]
        rows += [] if config.model.attention_only else [("mlp", layer, None)]
    total, parts = jax.device_get(shares())
    require(
        abs(parts.sum() - total) <= 1e-2 * np.abs(parts).sum(),
        f"The parts add up to {parts.sum():.4g}, not to {total:.4g}. Attribution needs a linear "
        "metric and read-out, and no hook on the residual stream.",
    )
    table = pd.DataFrame([*rows, ("biases", None, None)], columns=["part", "layer", "head"])
    return table.astype({"layer": "Int64", "head": "Int64"}).assign(attribution=parts)


def _measured(metric: Metric, done: Pass) -> jax.Array:
    """A value for each prediction counts where the task scores that."""
    with naming_users_code(), indices.checked("The metric"):
        values = metric(done.outputs[:, 0] if done.targets.places == LAST else done.outputs)
    each = jnp.shape(values) == done.targets.weights.shape and done.targets.weights.shape[1] > 1
    return _mean(values, done.targets) if each else jnp.mean(values)


def _right_output(done: Pass) -> jax.Array:
    """The logit of each target, or where targets are numbers, the output times the target."""
    outputs, targets = done.outputs, done.targets
    if outputs.ndim > targets.values.ndim:
        outputs = jnp.take_along_axis(outputs, targets.values[..., None], -1)
    else:
        outputs *= targets.values
    return _mean(outputs.reshape(*targets.weights.shape, -1).sum(-1), targets)


def _mean(values: jax.Array, targets: Targets) -> jax.Array:
    return (values * targets.weights).sum() / targets.weights.sum()
