"""Adds a command's runs to those that a sweep already has."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.runs import directory
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files
from emergent_icl.training.sweeps import Changes, Plan, PlannedRun


def merge(root: files.Path, recorded: Plan, command: Plan) -> Plan:
    """Adds a command's points and seeds to a sweep.

    A recorded point keeps its folder and its seeds. It takes on what the command has changed among
    the settings that a run may change on resuming, such as `steps` and `data.path`, so that the
    whole sweep has one length and one data set.

    Args:
      root: The work directory.
      recorded: The sweep so far, with its dropped points.
      command: The runs that the command asks for. Its description of the sweep is the one kept.

    Returns:
      The whole sweep, with its dropped points.

    Raises:
      UserError: The command changes any other setting of the recorded points.
    """
    earlier = _by_label(recorded.members)
    new = _by_label(command.members)
    dropped = set(recorded.dropped)
    per_seed = {"seed"}.union(*(run.seed_values for run in (*recorded.members, *command.members)))
    subject = f"{root} holds sweep {command.name}"
    record = _any_record(root, recorded.members)

    updates = _common_updates(recorded.common, command, per_seed)
    here = settings.restored(command.common)
    there = settings.restored({**command.common, **{key: old for key, (old, _) in updates.items()}})
    directory.require_same_config(there, here, subject, record, there.steps)
    # What passed may change on resuming, or belongs to a plugin that this command does not load.
    updates = {key: update for key, update in updates.items() if key in settings.SETTINGS}

    points: dict[str, list[PlannedRun]] = {}
    for old_label, runs in earlier.items():
        label = _label_now(runs[0], new)
        before = runs[0].point_config
        if label in new:
            dropped.discard(old_label)
            point = new[label][0].point
            config = new[label][0].point_config
            same_seed = settings.changed(
                before, {key: config[key] for key in per_seed if key in settings.SETTINGS}
            )
            directory.require_same_config(same_seed, config, subject, record, before.steps)
        else:
            point = runs[0].point
            config = _updated(runs[0], updates)
        if config.steps < before.steps and old_label not in dropped:
            _require_not_past(root, runs, config.steps)
        by_seed = {run.seed: run for run in (*runs, *new.get(label, ()))}
        points[label] = [
            PlannedRun(point, runs[0].point_folder, config, seed, by_seed[seed].seed_values)
            for seed in sorted(by_seed)
        ]
    points |= {label: runs for label, runs in new.items() if label not in points}

    return dataclasses.replace(
        command,
        sweep=dataclasses.replace(
            command.sweep, points=[runs[0].point for runs in points.values()]
        ),
        members=[run for runs in points.values() for run in runs],
        common={**recorded.common, **{key: value for key, (_, value) in updates.items()}},
        dropped=[label for label in points if label in dropped and label not in new],
    )


def _common_updates(
    recorded: Changes, command: Plan, per_seed: Collection[str]
) -> dict[str, tuple[Any, Any]]:
    """Returns the (recorded, new) values of the common settings that a command changes.

    A change does not count if it reaches none of the command's points, since each of them sets
    that key itself or has the recorded value anyway.
    """
    unknown = {key for key, value in recorded.items() if value is None}
    known = settings.restored({key: recorded[key] for key in recorded.keys() - unknown})
    updates = {}
    for key, (old, new) in settings.differences(known, command.common).items():
        if key in unknown or key in per_seed:
            continue
        reached = (run for run in command.members if key not in run.point.changes)
        if new is None or any(run.point_config[key] != old for run in reached):
            updates[key] = (old, new)
    return updates


def _updated(run: PlannedRun, updates: dict[str, tuple[Any, Any]]) -> ConfigDict:
    """Returns the config of a run's point, with the updates to settings that it does not set."""
    changes = {
        key: new
        for key, (old, new) in updates.items()
        if key not in run.point.changes and run.point_config[key] == old
    }
    return settings.changed(run.point_config, changes)


def _require_not_past(root: files.Path, runs: Sequence[PlannedRun], steps: int) -> None:
    """If a sweep were shortened below what has trained, the report would hide the runs' ends."""
    for run in runs:
        run_dir = RunDir(root / run.folder)
        if run_dir.exists():
            run_dir.require_not_past(steps)


def _any_record(root: files.Path, runs: Sequence[PlannedRun]) -> directory.Record:
    """A run's record has the defaults of its plugins' settings, which this command may lack."""
    for run in runs:
        run_dir = RunDir(root / run.folder)
        if run_dir.exists():
            return run_dir.record()
    return {}


def _by_label(runs: Sequence[PlannedRun]) -> dict[str, list[PlannedRun]]:
    groups: dict[str, list[PlannedRun]] = {}
    for run in runs:
        groups.setdefault(run.point.label, []).append(run)
    return groups


def _label_now(recorded: PlannedRun, new: dict[str, list[PlannedRun]]) -> str:
    """Returns the command's label for a recorded point, so that a renamed point keeps its runs."""
    label = recorded.point.label
    changes = _changes(recorded)
    if label in new and _changes(new[label][0]) == changes:
        return label
    return next((other for other, runs in new.items() if _changes(runs[0]) == changes), label)


def _changes(run: PlannedRun) -> Changes:
    """Returns what a run's point sets, in the types that a config gives the values."""
    return {key: run.point_config[key] for key in run.point.changes}
