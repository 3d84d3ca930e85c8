"""Singh et al. (2024): give a model part of the induction circuit, and it learns the rest sooner.

    emergent-icl sweep --config=clamps --sweep=clamps,labels --workdir=runs/clamps

Their task and model, on Omniglot's pixels in place of ResNet features.
docs/results/clamps.md has the results.
Shapes: B sequences, H heads, and 5 tokens: item, label, item, label, query.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

import emergent_icl
from emergent_icl.data import kinds
from emergent_icl.tasks import hooks
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep

FIRST_HEAD = (np.arange(8) == 0)[:, None, None]
EARLIER = [0, 0, 1, 2, 3]  # The token before each; the first has only itself.


def dealt(
    rng: np.random.Generator, task: kinds.Sampler, pool: kinds.Pool, count: int
) -> kinds.Sequences:
    """Two classes with a random pair of labels. A fifth of the pairs never occur."""
    pairs = np.array(list(itertools.combinations(range(task.data.num_labels), 2)))
    trained = np.random.default_rng(0).permutation(pairs)[: round(0.8 * len(pairs))]
    labels = rng.permuted(rng.choice(trained, count), axis=1)
    return kinds.few_shot(rng, task, pool.distinct(rng, count, 2), labels)


def previous_token(attention: jax.Array) -> jax.Array:
    """Makes the first head attend to the token before."""
    return jnp.where(FIRST_HEAD, np.eye(5)[EARLIER], attention)


def moved_later(_: jax.Array, view: hooks.View) -> jax.Array:
    """Gives each context token the embedding of the one before, as an ideal first layer would."""
    return view.activations["tokens"][:, [*EARLIER[:-1], 4]]


def right_label(attention: jax.Array, view: hooks.View) -> jax.Array:
    """Makes the first head attend from the query to the label of its class."""
    matches = view.batch.classes[:, :-1] == view.batch.classes[:, -1:]
    from_query = jnp.zeros((len(matches), 5)).at[:, 1::2].set(matches)
    return attention.at[:, 0, -1].set(from_query)


kinds.KINDS["dealt"] = kinds.Kind(dealt, closed=True, own_labels=False)
emergent_icl.HOOKS["one_head"] = {"layer1/heads": lambda heads: heads * FIRST_HEAD}
emergent_icl.HOOKS["previous_token"] = {"layer0/attention": previous_token}
emergent_icl.HOOKS["first_layer"] = {
    "layer1/query_input": moved_later,
    "layer1/key_input": moved_later,
    "layer1/value_input": lambda _, view: view.activations["tokens"],
}
emergent_icl.HOOKS["match"] = {"layer1/attention": right_label}


def get_config() -> ConfigDict:
    return emergent_icl.get_config(
        "paper",
        {
            "recipe": "clamps",
            "steps": 20_000,
            "eval_every": 200,
            "eval_sequences": 250,
            "checkpoint_every": 10_000,
            "evaluators": ("dealt",),
            "hooks": ("one_head",),
            "data.image_size": 22,
            "data.standardize": True,
            "data.exemplars": 1,
            "data.num_classes": 50,
            "data.num_labels": 5,
            "data.context_length": 2,
            "data.shots": 1,
            "data.burst_pattern": (1,),
            "data.mix": (("dealt", "trained", 1.0),),
            "model.encoder": "linear",
            "model.layers": 2,
            "model.attention_only": True,
            "model.positions": "rotary",
            "model.timescale": 10_000.0,
            "optimizer.learning_rate": 1e-5,
            "optimizer.warmup_steps": 0,
            "optimizer.schedule": "constant",
        },
    )


def slower(*labels: str) -> list[Check]:
    """Checks that each point's loss reaches 0.35 later than the next point's."""
    return [Check("dealt/loss", *pair, reaches=0.35) for pair in itertools.pairwise(labels)]


CLAMPS = ("previous_token", "first_layer", "match")
SWEEPS["clamps"] = Sweep(
    [Point("none", {}), *(Point(name, {"hooks": ("one_head", name)}) for name in CLAMPS)],
    recipe="clamps",
    title="Clamps during training (Singh et al. 2024)",
    axis="Clamp",
    show=("dealt/loss",),
    time="sequences",
    claim="The more of the circuit is given, the sooner the loss falls to 0.35.",
    checks=slower("none", *CLAMPS),
)
STEPS = {5: 20_000, 10: 50_000, 15: 70_000}
SWEEPS["labels"] = Sweep(
    [Point(str(n), {"data.num_labels": n, "steps": steps}) for n, steps in STEPS.items()],
    recipe="clamps",
    title="Number of labels (Singh et al. 2024)",
    axis="Labels",
    show=("dealt/loss",),
    time="sequences",
    claim="With more labels, the loss takes longer to fall to 0.35.",
    checks=slower("15", "10", "5"),
)
