"""A small language model of WikiText-2's words, or of any text in `data.path`.

    export EMERGENT_ICL_WIKITEXT=data/wikitext  # A folder with the validation and test .txt files.
    emergent-icl train --config=text --workdir=runs/text
    emergent-icl sweep --config=text --sweep=corpora --workdir=runs/corpora

docs/results/corpora.md has the results, and says how to make the corpora.
"""

import itertools
import os

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.training.sweeps import SWEEPS, Check, Point, Sweep


def get_config() -> ConfigDict:
    config = settings.defaults()
    config.recipe = "text"
    config.task = "text"
    config.steps = 1_500
    config.batch_size = 8
    config.evaluators = ("text", "repeats")
    config.eval_sequences = 500
    config.eval_every = 500
    config.checkpoint_every = 500

    config.data.path = os.environ.get("EMERGENT_ICL_WIKITEXT", "")
    config.data.vocabulary = 2_048
    config.data.common_classes = 1_000
    config.data.length = 128

    config.model.layers = 2
    config.model.heads = 2
    config.model.positions = "rotary"
    config.model.timescale = 10_000.0
    config.model.tied_head = True

    config.optimizer.learning_rate = 5e-3
    config.optimizer.warmup_steps = 200
    config.optimizer.clip_norm = 1.0
    config.optimizer.weight_decay = 0.1
    return config


# Shuffling single words destroys grammar as well as bursts. Runs of 8 keep much of the grammar.
SWEEPS["shuffling"] = Sweep(
    [
        Point("real", {"data.shuffle": 0}),
        Point("shuffled runs of 8", {"data.shuffle": 8}),
        Point("shuffled words", {"data.shuffle": 1}),
    ],
    recipe="text",
    title="Real and shuffled text, both tested on real held-out text",
    axis="Training order",
    show=("text/loss", "text/in_context_score", "text/rare.shown", "text/rare.new", "repeats/loss"),
    claim="Only the real order teaches a model to gain from a long context, and to copy from it.",
    checks=[
        Check("text/in_context_score", "shuffled words", "real", margin=0.01),
        Check("text/in_context_score", "shuffled runs of 8", "real", margin=0.01),
        Check("repeats/loss", "shuffled words", "real"),
    ],
)

_CORPORA = ("wikitext", "perl", "python")  # From the least bursty to the most.
SWEEPS["corpora"] = Sweep(
    [
        Point(name + suffix, {"data.path": f"corpora/{name}.txt", "data.shuffle": run})
        for name in _CORPORA
        for suffix, run in (("", 0), (", shuffled", 1))
    ],
    base={
        "steps": 2_000,
        "evaluators": ("text",),
        "eval_sequences": 4_000,
        "eval_every": 1_000,
        "data.unit": "bare_words",
        "model.attention_only": True,
    },
    recipe="text",
    title="Three texts and their shuffled selves, tested on real held-out text",
    axis="Training text",
    show=("text/repeat_gain",),
    bars=True,
    claim="A model finds a rare word easier after a context that has shown it, if it was trained "
    "on text in its real order, and the more so the burstier that is.",
    checks=[
        *(Check("text/repeat_gain", name, f"{name}, shuffled", margin=0) for name in _CORPORA),
        *(
            Check("text/repeat_gain", more, less, margin=0)
            for less, more in itertools.pairwise(_CORPORA)
        ),
    ],
)
