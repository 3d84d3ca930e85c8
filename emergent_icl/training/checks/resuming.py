"""Compares the present code with that of a run which is to be resumed, or to gain a seed."""

import math
from collections.abc import Mapping

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.data import kinds
from emergent_icl.errors import UserError
from emergent_icl.runs import arrays, checkpoints, identity, saved, sources
from emergent_icl.runs.directory import RunDir
from emergent_icl.settings import plugins, stages
from emergent_icl.training import scoring
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.setup import Setup

# How closely a recorded evaluation repeats, on a CPU in float32 and otherwise.
_CLOSELY = 1e-3
_ROUGHLY = 3e-2


def require_same(setup: Setup, run: RunDir) -> list[str]:
    """Raises UserError unless the run trained on this data, with code that computes the same.

    Returns:
      The metrics whose definitions have changed, which do not stop training.
    """
    if not run.exists():
        return []
    record = run.record()
    task = setup.model.task
    identity.require_same_data(record, task.recorded, task.config, run.path)
    if "behaviour" not in record:
        return _require_same_evaluation(setup, run)
    present = setup.checks.behaviour()
    change = identity.first_change(record["behaviour"], present, run.reached())
    if change:
        raise UserError(_refusal(setup, run, change))
    return identity.redefined(record["behaviour"], present)


def users_files(config: ConfigDict) -> set[str]:
    """Returns the user's files that define anything which a config names."""
    components: list[object] = [kinds.KINDS]
    for staged in stages.configs(config).values():
        for key, setting in settings.SETTINGS.items():
            if isinstance(setting.choices, Mapping):
                names = staged[key] if isinstance(staged[key], tuple) else (staged[key],)
                components += map(setting.choices.get, names)
    return sources.files_of(components)


def users_sources(config: ConfigDict) -> sources.Sources:
    """Returns the text of those files, and of the configs and plugins that were run."""
    return sources.read([*plugins.files(), *users_files(config)])


def edits(before: sources.Sources, config: ConfigDict) -> str:
    """Ends a refusal with the difference between a run's files and the present ones."""
    if difference := sources.difference(before, users_sources(config)):
        return f"\n{difference}"
    return (
        " None of your files differs from the run's copy, so look at a file that they read, at a "
        "library, or at emergent-icl's own code."
    )


def _refusal(setup: Setup, run: RunDir, change: identity.Change) -> str:
    before = settings.differences(run.config(), setup.config)
    for key in ("stages", "data.path", "metrics"):
        before.pop(key, None)
    if before:  # These may change on resuming only because the package's code does not read them.
        as_before = settings.changed(setup.config, {key: old for key, (old, _) in before.items()})
        behaviour = setup.resources.checks(as_before).behaviour()
        if not identity.first_change(run.record()["behaviour"], behaviour, run.reached()):
            changed = ", ".join(f"{key} from {old} to {new}" for key, (old, new) in before.items())
            return (
                f"{run.path} cannot go on with {changed}: your code reads that setting, so "
                f"{change}, which the run has passed. Have the code read a setting that stays, "
                "such as optimizer.decay_steps, or train in another --workdir."
            )
    return (
        f"{run.path} holds a run whose code computed something else: {change}. Undo the edit, or "
        f"train in another --workdir.{edits(run.sources(), setup.config)}"
    )


def _require_same_evaluation(setup: Setup, run: RunDir) -> list[str]:
    """Checks a run of formats 1 to 3, by repeating its last evaluation that has a checkpoint."""
    rows = {int(row["step"]): row for row in run.readable_metrics()[0]}
    steps = [step for step in run.saved_steps() if step in rows]
    if not steps or not setup.exams:
        return []
    try:
        checkpoint = checkpoints.load(run.checkpoints, steps[-1])
    except checkpoints.DamagedError:  # Resuming reports that.
        return []
    start = stages.start_of(setup.config, checkpoint.step)
    device = setup.resources.devices.first(1)
    forms = setup.checks.shortcuts()[start].forms
    scorer = Scorer(setup.evaluated_model(start), device, setup.resources.stores, forms)
    like = {"weights": setup.model.layout.shapes}
    weights = arrays.fill(like, saved.state_of(checkpoint), f"Checkpoint {checkpoint.step}")
    present = scoring.summarize(scorer.start(weights["weights"], checkpoint.step, setup.exams)())

    differing = unrepeated(
        rows[checkpoint.step], present, run.record(), setup.config, device.platform
    )
    losses = [f"{exam.name}/loss" for exam in setup.exams]
    if all(key in differing for key in losses):
        key = losses[0]
        raise UserError(
            f"{run.path} holds a run whose code computed something else: its {key} at step "
            f"{checkpoint.step} was {rows[checkpoint.step][key]:.4g}, and is now "
            f"{present[key]:.4g}. Undo the edit to its model or its evaluators, or train in "
            "another --workdir."
        )
    return differing


def unrepeated(
    recorded: Mapping[str, float],
    present: Mapping[str, float],
    record: identity.Record,
    config: ConfigDict,
    platform: str,
) -> list[str]:
    """Returns the metrics of an evaluation that differ from the recorded ones beyond rounding."""
    trained_on_cpu = all("cpu" in used["devices"] for used in record.get("environments", ()))
    is_exact = trained_on_cpu and platform == "cpu" and config.model.dtype == "float32"
    tolerance = _CLOSELY if is_exact else _ROUGHLY
    differing = []
    for key in present.keys() & recorded.keys():
        # Rounding can turn one answer, which moves an accuracy by one sequence's share.
        slack = 0 if key.endswith(("/loss", "/kl")) else 1.5 / config.eval_sequences
        allowed = slack + tolerance * max(abs(recorded[key]), 0.1)
        if abs(present[key] - recorded[key]) > allowed and not math.isnan(recorded[key]):
            differing.append(key)
    return sorted(differing)
