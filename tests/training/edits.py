"""Two small studies, and edits to each: real ones, and ones that compute the same.

`python -m tests.training.edits` records the unedited studies in tests/fixtures/behaviour.json. Do
that under the oldest JAX that the package supports, and only when a study here changes.
"""

import contextlib
import json
import types
from unittest import mock

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import emergent_icl
from emergent_icl import tasks
from emergent_icl.models import layers, ops, positions, resnet, transformer
from emergent_icl.tasks import streams
from tests import helpers

RECORDED = helpers.ROOT / "tests/fixtures/behaviour.json"
MATRIX = np.random.RandomState(0).normal(0, 0.1, (8, 8)).astype("f4")
TABLE = np.random.RandomState(1).normal(size=(7, 8)).astype("f4")


def draw(rng, count, repeats=0.3):
    tokens = rng.integers(7, size=(count, 9))
    return np.where(rng.random(tokens.shape) < repeats, tokens[:, :1], tokens)


def smoothed(logits, targets, share=0.1):
    soft = optax.smooth_labels(jax.nn.one_hot(targets, 7), share)
    return optax.softmax_cross_entropy(logits, soft)


def adamw(rate, clip=1.0, **options):
    options = {"weight_decay": 0.1, **options}
    return optax.chain(optax.clip_by_global_norm(clip), optax.adamw(rate, **options))


def shrink(params, step, every=10, factor=0.9):
    return jax.tree.map(lambda array: array * jnp.where(step % every, 1, factor), params)


PARTS = {
    "draw": draw,
    "table": TABLE,
    "init": hk.initializers.RandomNormal(0.5),
    "heads": lambda x: 2 * x,
    "steer": lambda x, step: jnp.where(step < 10, x + x @ MATRIX, x),
    "loss": smoothed,
    "optimiser": adamw,
    "schedule": lambda step: 1e-3 * 0.99**step,
    "intervention": shrink,
    "measure": lambda logits: {},
    "more_arrays": {},
}


def tokens_study(**edited):
    """Has one of everything that a user can add."""
    own = types.SimpleNamespace(**PARTS | edited)

    class Task(streams.Stream):
        def store(self):
            return own.table

        def sample(self, rng, name, count):
            more = {key: np.full(count, value) for key, value in own.more_arrays.items()}
            return super().sample(rng, name, count).replace(**more)

        def show(self, batch):
            return super().show(batch.replace(vectors=own.table[batch.tokens]))

        def embed(self, mode, batch):
            vectors = batch.vectors if "vectors" in batch else mode.store[batch.tokens]
            return hk.Linear(8, w_init=own.init)(vectors)

        def measure(self, outputs, batch):
            return {**super().measure(outputs, batch), **own.measure(outputs)}

    def sampler(rng, task, count):
        return streams.Sequences.shifted(own.draw(rng, count))

    tasks.TASKS["own"] = streams.task_type(sampler, task=Task)
    emergent_icl.HOOKS["own"] = {
        "tokens": lambda x, view: own.steer(x, view.step),
        "layer0/heads": own.heads,
    }
    emergent_icl.LOSSES["own"] = lambda logits, targets, view: own.loss(logits, targets)
    emergent_icl.OPTIMIZERS["own"] = lambda config, rate: own.optimiser(rate)
    emergent_icl.SCHEDULES["own"] = lambda config: own.schedule
    emergent_icl.INTERVENTIONS["own"] = lambda params, step, key: own.intervention(params, step)
    names = {"task": "own", "loss": "own", "optimizer.name": "own", "optimizer.schedule": "own"}
    names |= dict.fromkeys(("hooks", "interventions", "evaluators"), ("own",))
    sizes = {"data.vocabulary": 7, "data.length": 8, "model.width": 8, "model.heads": 2}
    return emergent_icl.get_config("paper", names | sizes | {"model.layers": 1, "steps": 25})


def images_study():
    """The package's own ResNet and transformer."""
    changes = {"model.encoder": "resnet", "data.image_size": 12, "model.layers": 1}
    return helpers.tiny(changes | {"evaluators": ("icl",)})


def behaviour(study, *contexts, **edited):
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        return json.loads(json.dumps(helpers.setup(study(**edited)).checks.behaviour()))


def part(**edited):
    return lambda: behaviour(tokens_study, **edited)


def under(study, *contexts):
    return lambda: behaviour(study, *contexts)


def patched(owner, name, edit):
    """`edit` takes the package's function, and then that function's arguments."""
    usual = getattr(owner, name)
    return lambda: mock.patch.object(owner, name, lambda *a, **k: edit(usual, *a, **k))


def on_host(function):
    def hook(x):
        like = jax.ShapeDtypeStruct((), x.dtype)
        return x * jax.pure_callback(lambda: np.float32(function()), like)

    return hook


def average_pool(usual, x):
    return hk.avg_pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def convolve_in_halves(usual, x, kernel, stride):
    return usual(x, 0.25 * kernel, stride) + usual(x, 0.75 * kernel, stride)


# Each with the part that a refusal must name.
REAL = {
    "more repeats": ("training sequences", part(draw=lambda rng, n: draw(rng, n, 0.31))),
    "one stored number": ("stored data", part(table=TABLE + 0.01 * (TABLE.max() == TABLE))),
    "a wider start": ("first weights", part(init=hk.initializers.RandomNormal(0.51))),
    "a hook 1% stronger": ("forward pass", part(heads=lambda x: 2.02 * x)),
    "a callback's body": ("forward pass", part(heads=on_host(lambda: 2.1))),
    "another captured matrix": (
        "forward pass",
        part(steer=lambda x, step: jnp.where(step < 10, x + x @ MATRIX.T, x)),
    ),
    "a hook that lasts longer": (
        "forward pass",
        part(steer=lambda x, step: jnp.where(step < 12, x + x @ MATRIX, x)),
    ),
    "a stopped gradient": ("gradient", part(heads=lambda x: 2 * jax.lax.stop_gradient(x))),
    "more smoothing": ("loss", part(loss=lambda *given: smoothed(*given, 0.11))),
    "a small z-loss": (
        "loss",
        part(loss=lambda z, y: smoothed(z, y) + 1e-4 * jax.nn.logsumexp(z, -1) ** 2),
    ),
    "Adam's first beta": ("optimiser", part(optimiser=lambda rate: adamw(rate, b1=0.91))),
    "Adam's second beta": ("optimiser", part(optimiser=lambda rate: adamw(rate, b2=0.99))),
    "Adam's epsilon": ("optimiser", part(optimiser=lambda rate: adamw(rate, eps=1e-6))),
    "weight decay": ("optimiser", part(optimiser=lambda rate: adamw(rate, weight_decay=0.11))),
    "clipping": ("optimiser", part(optimiser=lambda rate: adamw(rate, clip=2.0))),
    "Nesterov": ("optimiser", part(optimiser=lambda rate: adamw(rate, nesterov=True))),
    "a slower decay": ("learning rate", part(schedule=lambda step: 1e-3 * 0.991**step)),
    "shrinking less": ("interventions", part(intervention=lambda *a: shrink(*a, factor=0.91))),
    "shrinking oftener": ("interventions", part(intervention=lambda *a: shrink(*a, every=5))),
    "sharper attention": (
        "forward pass",
        under(
            tokens_study,
            patched(transformer, "attention", lambda f, q, *a, **k: f(1.02 * q, *a, **k)),
        ),
    ),
    "another timescale": (
        "forward pass",
        under(tokens_study, patched(positions, "sinusoids", lambda f, n, d, t: f(n, d, t + 1))),
    ),
    "average pooling": (
        "forward pass",
        under(images_study, patched(ops, "max_pool", average_pool)),
    ),
    "a ResNet's branch": (
        "forward pass",
        under(images_study, patched(resnet, "residual", lambda f, *a: 1.02 * f(*a))),
    ),
    "batch norm's decay": (
        "running statistics",
        under(images_study, lambda: mock.patch.object(layers, "_DECAY", 0.91)),
    ),
}

HARMLESS = {
    "nothing": part(),
    "nothing, with a ResNet": under(images_study),
    "x + x": part(heads=lambda x: x + x),
    "two roundings": part(heads=lambda x: x / 3 * 6),
    "a print": part(heads=lambda x: (jax.debug.print(""), 2 * x)[1]),
    "a constant from the host": part(heads=on_host(lambda: 2.0)),
    "a matrix folded": part(
        steer=lambda x, step: x @ (np.eye(8, dtype="f4") + MATRIX * (step < 10))
    ),
    "the last bit of a matrix": part(
        steer=lambda x, step: jnp.where(step < 10, x + x @ np.nextafter(MATRIX, 9), x)
    ),
    "the last bit of the store": part(table=np.nextafter(TABLE, 9)),
    "narrower integers": part(draw=lambda rng, count: draw(rng, count).astype("i2")),
    "an array for a measure": part(more_arrays={"difficulty": 1.0}),
    "a new measure": part(measure=lambda logits: {"peak": logits.max(-1)}),
    "the loss written out": part(
        loss=lambda z, y: 0.9 * ops.cross_entropy(z, y) - 0.1 * jax.nn.log_softmax(z).mean(-1)
    ),
    "AdamW from its parts": part(
        optimiser=lambda rate: optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.scale_by_adam(),
            optax.add_decayed_weights(0.1),
            optax.scale_by_learning_rate(rate),
        )
    ),
    "Optax's schedule": part(schedule=optax.exponential_decay(1e-3, 1, 0.99)),
    "an intervention by cond": part(
        intervention=lambda p, step: jax.lax.cond(step % 10, lambda: p, lambda: shrink(p, 0))
    ),
    "float64 on": under(tokens_study, jax.enable_x64),
    "bfloat16 products": under(tokens_study, lambda: jax.default_matmul_precision("bfloat16")),
    "another generator": under(tokens_study, lambda: jax.default_prng_impl("rbg")),
    "the former random bits": under(tokens_study, lambda: jax.threefry_partitionable(False)),
    "convolutions in two parts": under(images_study, patched(ops, "convolve", convolve_in_halves)),
    "float64 on, with a ResNet": under(images_study, jax.enable_x64),
}


if __name__ == "__main__":
    found = {study.__name__: behaviour(study) for study in (tokens_study, images_study)}
    RECORDED.write_text(json.dumps({"jax": jax.__version__, **found}) + "\n")
