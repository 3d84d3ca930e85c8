"""The operations from which the models are built, in plain JAX.

A function marked `@replaceable` has a faster form in `models/cpu/`. The plain function is the
definition: edit it freely. A run uses the faster form only if the plain one is unedited and the two
give the same numbers.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import optax

EPSILON = 1e-5  # Added to a variance before dividing by its root.

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Average = Callable[[jax.Array], jax.Array]  # Averages over the devices that share a batch.
Forms = Mapping[Callable, Callable]  # From a replaceable function to the form that stands in.

_FORMS: contextvars.ContextVar[Forms] = contextvars.ContextVar("forms")


def replaceable(plain: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Lets `using` put another form in the place of a function."""

    @functools.wraps(plain)
    def operation(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        form = _FORMS.get({}).get(operation, plain)
        return form(*args, **kwargs)

    return operation


@contextlib.contextmanager
def using(forms: Forms) -> Iterator[None]:
    """Within this context, and only in this thread, `forms` replace the plain functions."""
    token = _FORMS.set(forms)
    try:
        yield
    finally:
        _FORMS.reset(token)


def at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@replaceable
def matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiplies two matrices, or two stacks of matrices with the same leading axes."""
    return x @ y


@replaceable
def multiply(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Multiplies `x` by a factor that broadcasts to its shape."""
    return x * factor


@replaceable
def standardize(x: jax.Array, centre: bool) -> jax.Array:
    """Gives the last axis a mean square of 1, after a mean of 0 if asked to `centre` it."""
    if centre:
        x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + EPSILON)


@replaceable
def dropout_mask(keys: jax.Array, site: int, share: float, shape: tuple[int, ...]) -> jax.Array:
    """Returns, for each key, a mask of that `shape` which is True with probability `share`.

    Each `site` of the model gets other masks from the same keys.
    """

    def mask(key: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, site), jnp.float32(share), shape)

    return jax.vmap(mask)(keys)


@replaceable
def unembed(states: jax.Array, table: jax.Array) -> jax.Array:
    """Scores states [N, D] against every row of an embedding table [V, D]."""
    return states @ table.T


@replaceable
def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the loss [...] of logits [..., V], given the right labels [...]."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@replaceable
def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves [N, H, W, C] with a kernel [side, side, C, C'], under SAME padding."""
    layout = ("NHWC", "HWIO", "NHWC")
    kernel = kernel.astype(images.dtype)
    return jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), "SAME", dimension_numbers=layout
    )


def max_pool(images: jax.Array) -> jax.Array:
    """Takes the maximum of each 3x3 window of [N, H, W, C], at a stride of 2."""
    return jax.lax.reduce_window(images, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


@replaceable
def channel_moments(images: jax.Array, average: Average) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and variance of each channel of [N, H, W, C], over the whole batch."""
    return combine_moments(images.mean((0, 1, 2)), images.var((0, 1, 2)), average)


@replaceable
def scale_and_shift(images: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    """Applies a gain and a shift, both [C], to each channel of [N, H, W, C]."""
    return images * gain + shift


def combine_moments(
    mean: jax.Array, variance: jax.Array, average: Average
) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and variance of the whole batch from each device's own, in one exchange.

    The variance between devices is a small difference of large squares. So each mean is split into
    8 leading bits, whose square is exact, and a remainder, whose rounding is too small to matter.
    """
    coarse = jax.lax.stop_gradient(jax.lax.reduce_precision(mean, 8, 7))
    fine = mean - coarse
    parts = [coarse, fine, coarse * coarse, fine * (mean + coarse), variance]
    coarse, fine, square, rest, within = average(jnp.stack(parts))
    mean = coarse + fine
    between = (square - coarse * coarse) + (rest - fine * (mean + coarse))
    # Rounding can make `between` negative. This raises it to 0, and keeps its gradient.
    return mean, within + between - jax.lax.stop_gradient(jnp.minimum(between, 0))
