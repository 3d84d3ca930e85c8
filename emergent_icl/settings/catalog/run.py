"""The settings of a run as a whole."""

from ml_collections import ConfigDict

from emergent_icl.settings.catalog.model import MODULES
from emergent_icl.settings.declarations import If, declare, fixed

_WARM_START = If("init_from", lambda config: config.init_from)


def _evaluators(config: ConfigDict) -> tuple[str, ...]:
    if config.data.protocol == "authors" and "icl_published" not in config.evaluators:
        return (*config.evaluators, "icl_published")
    return config.evaluators


fixed(
    "batch_size",
    32,
    "Sequences in a step, over all the devices of a run. Their number must divide it",
    minimum=1,
    maximum=65_536,
)
declare(
    "checkpoint_every",
    5_000,
    "Steps between checkpoints. The last step is saved too",
    minimum=1,
    maximum=2**31 - 1,
    may_change="on resuming",
)
declare(
    "checkpoint_per_decade",
    0,
    "Also save at this many steps in each power of ten, as `eval_per_decade` does",
    minimum=0,
    maximum=1_000,
    may_change="on resuming",
)
declare(
    "context_loss",
    0.0,
    "Share of the loss taken on the context items' predictions; the query has the rest",
    minimum=0,
    maximum=1,
)
fixed(
    "eval_every",
    5_000,
    "Steps between evaluations. The last step is evaluated too",
    minimum=1,
    maximum=2**31 - 1,
)
fixed("eval_initial", False, "Evaluate at step 0 too")
fixed(
    "eval_per_decade",
    0,
    "Also evaluate at this many steps, evenly spaced on a logarithmic scale, from 1 to 10, from "
    "10 to 100 and so on",
    minimum=0,
    maximum=1_000,
)
fixed(
    "eval_seed",
    -1,
    "The seed of the evaluators' sequences; -1 follows `seed`",
    minimum=-1,
    maximum=2**31 - 1,
)
fixed(
    "eval_sequences",
    1_000,
    "How many sequences each evaluator scores. They are the same at every step and stage",
    minimum=1,
    maximum=1_000_000,
)
fixed(
    "evaluators",
    ("icl", "icl_trained", "iwl", "iwl_common", "iwl_rare", "flip", "ciwl"),
    "What is scored, such as `--config.evaluators=icl,iwl_top10`",
    follows=_evaluators,
)
declare("hooks", (), "Entries of `HOOKS` that replace activations throughout")
fixed(
    "init_from",
    "",
    "A run directory, an exported file or `pretrained:paper`, whose weights start this run",
)
fixed(
    "init_modules",
    (),
    "The modules to take from `init_from`; none listed means all",
    choices=MODULES,
    only_if=_WARM_START,
)
fixed(
    "init_seed",
    -1,
    "The seed of the initial weights and of interventions; -1 follows `seed`",
    minimum=-1,
    maximum=2**31 - 1,
)
fixed(
    "init_step",
    -1,
    "The step of `init_from` to take: -1 for the latest, and 0 for its initial weights",
    minimum=-1,
    only_if=_WARM_START,
)
declare(
    "interventions", (), "Entries of `INTERVENTIONS` that change the parameters after each step"
)
declare(
    "keep_checkpoints",
    0,
    "Keep only this many of the newest checkpoints; 0 keeps all",
    minimum=0,
    may_change="on resuming",
)
declare("loss", "task", "The entry of `LOSSES` that training lowers; `task` is the task's own")
declare(
    "metrics",
    (),
    "Entries of `METRICS` that every evaluator also reports",
    may_change="on resuming",
)
fixed(
    "recipe",
    "paper",
    "The shipped config that this one builds on, which sets the scale of the shipped sweeps",
)
fixed(
    "seed",
    0,
    "Seeds the initial weights, training batches, noise and the evaluators' sequences",
    minimum=0,
    maximum=2**31 - 1,
)
fixed(
    "stages",
    (),
    "`(step, key, value)` triples: after that many steps, the key has that value. Those at or "
    "beyond the last checkpoint may be added or changed on resuming",
)
declare(
    "steps",
    500_000,
    "How many updates to take. Raise it to extend a run; no schedule depends on it",
    minimum=1,
    maximum=2**31 - 1,
    may_change="on resuming",
)
fixed("task", "pairs", "What the model learns")
fixed(
    "train_seed",
    -1,
    "The seed of the training batches, their noise and dropout; -1 follows `seed`",
    minimum=-1,
    maximum=2**31 - 1,
)
