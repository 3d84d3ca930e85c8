import jax
import jax.numpy as jnp
import numpy as np
import pytest

from emergent_icl import UserError
from emergent_icl.tasks import indices

X = np.arange(24, dtype="f4").reshape(2, 3, 4) - 5
WRONG = [
    lambda x: x[:, 3],
    lambda x: x[:, -4],
    lambda x: (2 * x)[..., jnp.array([0, 4])],
    lambda x: x[np.arange(2), np.array([0, 3])],
    lambda x: x.at[:, 3].set(0),
    lambda x: x.at[2].add(1),
    lambda x: x.at[:, :, [1, 9]].multiply(0),
    lambda x: x * jnp.ones(4).at[4].set(0),
    lambda x: jnp.take(x, 3, axis=1),
    lambda x: jnp.take_along_axis(x, jnp.full((2, 3, 1), 4), 2),
    lambda x: jax.lax.dynamic_slice_in_dim(x, 2, 2, axis=1),
    lambda x: jax.lax.dynamic_update_slice_in_dim(x, x[:, :2], 2, axis=1),
    lambda x: x[x[0, 0, 0].astype(int) + 7],
    jax.jit(lambda x: x[:, 3]),
]
RIGHT = [
    lambda x: x[:, -3],
    lambda x: x[:, 1:99],
    lambda x: x.at[:, 2, ::2].set(0),
    lambda x: x.at[np.arange(2), np.array([0, 2])].add(1),
    lambda x: x.at[:, 9].get(mode="clip"),
    lambda x: x.at[jnp.nonzero(x > 0, size=5)].set(0),
    lambda x: jnp.repeat(x, np.array([2, 0]), axis=0),
    lambda x: jnp.median(x, -1) + jnp.sort(jax.nn.relu(x))[..., 0],
    lambda x: jnp.roll(x, x[0, 0, 0].astype(int), 2),
    lambda x: jax.vmap(lambda row, at: row[at])(x, jnp.array([0, 2])),
    lambda x: jax.grad(lambda x: jax.nn.softmax(x)[..., 3].sum())(x),
    lambda x: jax.lax.scan(lambda total, row: (total + row[2], None), x[0, 0], x)[0],
]


def checked(function):
    def call(x):
        with indices.checked("It"):
            return function(x)

    return call


@pytest.mark.parametrize("compile_", [lambda f: f, indices.jit_with_checks], ids=["eager", "jit"])
class TestIndices:
    @pytest.mark.parametrize("function", WRONG)
    def test_one_out_of_range_is_refused(self, function, compile_):
        with pytest.raises(UserError, match="It has an index that is out of range"):
            compile_(checked(function))(jnp.asarray(X))

    @pytest.mark.parametrize("function", RIGHT)
    def test_any_other_gives_what_it_would_unchecked(self, function, compile_):
        found = compile_(checked(function))(jnp.asarray(X))
        np.testing.assert_allclose(found, function(jnp.asarray(X)), atol=1e-6)


def test_a_function_is_called_once_with_real_arrays():
    seen = []
    checked(lambda x: seen.append(np.asarray(x[x > 17])))(jnp.asarray(X))
    assert [array.tolist() for array in seen] == [[18]]
