"""Which parts of a model cause an output: activation patching, and direct attribution.

Shapes: B sequences, H heads, S tokens, K width of a head, D width.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import tqdm.auto
from jax.typing import ArrayLike

from emergent_icl.analysis.heads import layers
from emergent_icl.analysis.probes import Choice, Probe
from emergent_icl.errors import naming_users_code, require
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import ENCODER, Weights
from emergent_icl.models.ops import EPSILON
from emergent_icl.tasks import indices
from emergent_icl.tasks.batch import LAST, Batch, Targets
from emergent_icl.tasks.forward import Model, Pass
from emergent_icl.tasks.hooks import Hook

Metric = Callable[[jax.Array], ArrayLike]  # Of outputs that are shaped as `Run.logits` gives them.

_OUTSIDE_LAYERS = ("items", "tokens", "final", "logits")
_ONLY_IF_NAMED = ("query_input", "key_input", "value_input")


def patch(
    probe: Probe,
    weights: Weights,
    step: int,
    batches: Sequence[Batch],
    activation: str,
    by: Sequence[str],
    metric: Metric | None,
) -> pd.DataFrame:
    """Does the work of `Run.patch`. The `batches` are its source and its target."""
    model = probe.model
    shapes = [jax.tree.map(np.shape, batch) for batch in batches]
    require(shapes[0] == shapes[1], "The source and the target must have the same shapes.")
    kept = probe.collect(weights, step, batches[0], _choice(model, activation), None)
    require(
        kept,
        f"patch takes an activation's name, or what follows layerN/ in one, not {activation!r}.",
    )
    names = list(kept)
    shape = kept[names[0]].shape
    axes = _axes(names[0], len(shape))
    sizes = {"layer": len(names)} | {name: shape[axis] for name, axis in axes.items()}
    require(set(by) <= set(sizes), f"by={tuple(by)} must name some of: {', '.join(sizes)}.")
    source, target = probe.scorer.encoded(weights, batches, names)
    wanted = model.task.targets(source, training=False)

    @indices.jit_with_checks
    def score(
        weights: Weights,
        batch: Batch,
        kept: Mapping[str, np.ndarray],
        masks: Mapping[str, np.ndarray],
    ) -> jax.Array:
        def hook(layer: int, x: jax.Array) -> jax.Array:
            is_patched = masks["layer"][layer]
            for name, axis in axes.items():
                is_patched &= jnp.expand_dims(masks[name], np.delete(range(x.ndim), axis).tolist())
            return jnp.where(is_patched, kept[names[layer]], x)

        hooks = {name: functools.partial(hook, layer) for layer, name in enumerate(names)}
        result = model(weights, batch, step, Mode(), hooks)
        if metric:
            return _measured(metric, result._replace(targets=wanted))
        return _mean(model.task.loss(result.outputs, wanted.values), wanted)

    def masks(part: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Marks one place along each axis that `part` names, and every place along the others."""
        every = {name: np.ones(size, bool) for name, size in sizes.items()}
        return every | {name: np.arange(sizes[name]) == place for name, place in part.items()}

    weights, target, kept = jax.device_put((weights, target, kept))
    nothing = masks({"layer": -1})
    of_source = float(score(weights, source, kept, nothing))
    of_target = float(score(weights, target, kept, nothing))
    require(
        of_source != of_target,
        "The source and the target score alike, so nothing can be recovered.",
    )
    columns = [name for name in sizes if name in by]
    grid = itertools.product(*(range(sizes[name]) for name in columns))
    parts = [dict(zip(columns, places)) for places in grid]
    progress = tqdm.auto.tqdm(parts, "Patching", leave=False, disable=None)
    table = pd.DataFrame(parts, index=range(len(parts)))
    table["metric"] = [float(score(weights, target, kept, masks(part))) for part in progress]
    table["recovered"] = (table["metric"] - of_target) / (of_source - of_target)
    if "layer" in by:
        table["layer"] = np.take(layers(names), table["layer"])
    return table


def attribute(
    model: Model, weights: Weights, step: int, batch: Batch, metric: Metric | None
) -> pd.DataFrame:
    """Does the work of `Run.attribute`."""
    params = weights.params
    config = model.task.config
    layer_numbers = range(config.model.layers)
    require(
        all(f"layer{layer}/output" in params for layer in layer_numbers),
        f"Attribution needs a transformer, and this run's core is {config.model.core}.",
    )

    def value(on_final: Hook) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns what is split, and the activations, under a hook on the final states."""
        hooks = {"layer0/query_input": lambda x: x, "final": on_final}
        result = model(weights, batch, step, Mode(), hooks)
        measured = _measured(metric, result) if metric else _right_output(result)
        return measured, result.view.activations

    @indices.jit_with_checks
    def split() -> tuple[jax.Array, jax.Array]:
        total, seen = value(lambda x: x)
        # The read-out is affine, so its value at 0 and its slope describe it completely.
        read_out = jax.value_and_grad(lambda final: value(lambda _: final), has_aux=True)
        (constant, _), slope = read_out(jnp.zeros_like(seen["final"]))
        if config.model.norms:  # Take the slope back through the norm, at the whole's real scale.
            norm = params["final_norm"]
            whole = seen[f"layer{layer_numbers[-1]}/output"]
            constant += (slope * norm["offset"]).sum()
            slope *= norm["scale"] * jax.lax.rsqrt(whole.var(-1, keepdims=True) + EPSILON)
            slope -= slope.mean(-1, keepdims=True)
        parts = [(slope * seen["layer0/query_input"]).sum()]
        for layer in layer_numbers:
            heads = seen[f"layer{layer}/heads"]
            output = params[f"layer{layer}/output"]
            by_head = output["weight"].reshape(heads.shape[1], heads.shape[3], -1)
            parts += [*jnp.einsum("bhsk,hkd,bsd->h", heads, by_head, slope)]
            constant += (slope * output.get("bias", 0)).sum()
            if mlp := params.get(f"layer{layer}/mlp_out"):
                added = seen[f"layer{layer}/mlp"] @ mlp["weight"] + mlp.get("bias", 0)
                parts.append((slope * added).sum())
        return total, jnp.stack([*parts, constant])

    total, parts = jax.device_get(split())
    require(
        abs(parts.sum() - total) <= 1e-2 * np.abs(parts).sum(),
        f"The parts add up to {parts.sum():.4g}, not to {total:.4g}. Attribution needs a linear "
        "metric and read-out, and no hook on the residual stream.",
    )
    rows: list[tuple[str, int | None, int | None]] = [("embedding", None, None)]
    for layer in layer_numbers:
        rows += [("head", layer, head) for head in range(config.model.heads)]
        if not config.model.attention_only:
            rows.append(("mlp", layer, None))
    rows.append(("biases", None, None))
    table = pd.DataFrame(rows, columns=["part", "layer", "head"])
    return table.astype({"layer": "Int64", "head": "Int64"}).assign(attribution=parts)


def _choice(model: Model, activation: str) -> Choice:
    """Returns the activations that an argument of `Run.patch` stands for."""
    if activation in _OUTSIDE_LAYERS or "/" in activation:
        return Choice((activation,))
    if activation in _ONLY_IF_NAMED:
        count = model.task.config.model.layers
        return Choice(tuple(f"layer{layer}/{activation}" for layer in range(count)))
    return Choice(suffix=f"/{activation}")


def _axes(name: str, rank: int) -> dict[str, int]:
    """Returns the axes by which an activation of so many dimensions can be patched."""
    if name == "items" or name.startswith(ENCODER):
        return {"item": 1}
    if rank == 4:
        return {"head": 1, "token": 2}
    return {"token": 1} if rank == 3 else {}


def _measured(metric: Metric, result: Pass) -> jax.Array:
    """Returns a metric's mean. If it has a value for each prediction, only scored ones count."""
    targets = result.targets
    logits = result.outputs[:, 0] if targets.places == LAST else result.outputs
    with naming_users_code(), indices.checked("The metric"):
        values = jnp.asarray(metric(logits))
    is_by_prediction = values.shape == targets.weights.shape and values.shape[1] > 1
    return _mean(values, targets) if is_by_prediction else jnp.mean(values)


def _right_output(result: Pass) -> jax.Array:
    """Returns the mean logit of the targets, or where those are numbers, output times target."""
    outputs = result.outputs
    targets = result.targets
    if outputs.ndim > targets.values.ndim:
        outputs = jnp.take_along_axis(outputs, targets.values[..., None], -1)
    else:
        outputs *= targets.values
    return _mean(outputs.reshape(*targets.weights.shape, -1).sum(-1), targets)


def _mean(values: jax.Array, targets: Targets) -> jax.Array:
    return (values * targets.weights).sum() / targets.weights.sum()
