"""Reads and writes WORKDIR/sweeps/NAME.json, which lists every point and run of a sweep.

A manifest is only added to. A point stays in it once a command has given it, and a dropped point
is only marked. It also describes the sweep, so `report` needs no config file.
"""

import contextlib
import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any

from emergent_icl import settings
from emergent_icl.errors import UserError, choose, log, require
from emergent_icl.runs import migrations
from emergent_icl.storage import files, locks
from emergent_icl.training.sweeping import merging
from emergent_icl.training.sweeps import Check, Plan, PlannedRun, Point, Sweep, grid_name


def read_all(root: files.Path) -> list[Plan]:
    """Reads a work directory's sweeps, without their dropped points. Other files are skipped."""
    plans = []
    for path in _manifests(root):
        try:
            plans.append(read(path))
        except UserError as error:
            log(f"{error} It is passed over.")
    return [plan for plan in plans if plan.members]


def read(path: files.Path) -> Plan:
    """Reads one manifest, without its dropped points."""
    return _without_dropped(_read_whole(path))


def find(root: files.Path, name: str) -> Plan | None:
    """Returns a work directory's sweep of that name, with its dropped points, if it has one."""
    path = _path(root, name)
    return _read_whole(path) if path.exists() else None


def write(root: files.Path, plan: Plan) -> None:
    """Replaces a manifest. `add` is the way to record a command."""
    files.write(_path(root, plan.name), _text(plan))


def merged(root: files.Path, plan: Plan) -> Plan:
    """Returns a sweep as it will be once a command's runs are added. It writes nothing.

    Raises:
      UserError: The command's runs do not belong with those that the sweep has.
    """
    return _without_dropped(_merged_whole(root, plan))


def add(root: files.Path, plans: Sequence[Plan]) -> None:
    """Records a command's runs. If hosts start at once, one writes and the others only read."""

    def is_recorded(plan: Plan) -> bool:
        path = _path(root, plan.name)
        return path.exists() and path.read_bytes() == _text(_merged_whole(root, plan)).encode()

    while not all(map(is_recorded, plans)):
        with contextlib.suppress(locks.Taken), locks.claim(root / "sweeps", patient=False):
            for plan in plans:
                if not is_recorded(plan):
                    write(root, _merged_whole(root, plan))
            return
        time.sleep(1 if files.is_remote(root) else 0.05)


def drop(workdir: files.PathLike, labels: Sequence[str], name: str = "") -> list[str]:
    """Takes points out of a sweep. No run is changed or deleted.

    A later command that gives a dropped point brings it back, with all its runs.

    Args:
      workdir: The sweep's work directory.
      labels: The labels of the points.
      name: The sweep's name. It may be left out if the work directory has only one.

    Returns:
      The labels of the points that remain.

    Example:
      drop("runs/grid", ["0.5", "0.7"], name="p_bursty")
    """
    root = files.as_path(workdir)
    paths = {path.stem: path for path in _manifests(root)}
    require(paths, f"{root} holds no sweep.")
    require(
        name or len(paths) == 1,
        f"{root} holds several sweeps. Give --sweep with one of: {', '.join(paths)}.",
    )
    path = choose(paths, name or next(iter(paths)), "--sweep")
    with locks.claim(root / "sweeps", patient=True):
        plan = _read_whole(path)
        known = [point.label for point in plan.sweep.points]
        listed = f"The points of sweep {plan.name} are: {', '.join(map(repr, known))}."
        require(labels and not isinstance(labels, str), f"List the points to drop. {listed}")
        for label in labels:
            require(label in known, f"There is no point {label!r}. {listed}")
        dropped = [label for label in known if label in labels or label in plan.dropped]
        plan = dataclasses.replace(plan, dropped=dropped)
        remaining = _without_dropped(plan).sweep
        _require_checked_points(plan.name, remaining)
        write(root, plan)
    return [point.label for point in remaining.points]


def varied(plan: Plan) -> list[str]:
    """Returns the keys that a sweep's points set, or in which they differ."""
    keys = [key for point in plan.sweep.points for key in point.changes]
    for config in {member.point_folder: member.point_config for member in plan.members}.values():
        keys += settings.differences(plan.members[0].point_config, config)
    return [key for key in dict.fromkeys(keys) if key != "seed"]


def order_of_axes(root: files.Path, keys: list[str]) -> list[str]:
    """Returns a grid's keys in the order of the command that began it."""
    wanted = sorted(grid_name(keys).split("-"))
    for path in _manifests(root):
        words = path.stem.split("-")
        if sorted(words) == wanted:
            return sorted(keys, key=lambda key: words.index(grid_name([key])))
    return keys


def _merged_whole(root: files.Path, plan: Plan) -> Plan:
    recorded = find(root, plan.name)
    return plan if recorded is None else merging.merge(root, recorded, plan)


def _without_dropped(plan: Plan) -> Plan:
    points = [point for point in plan.sweep.points if point.label not in plan.dropped]
    members = [member for member in plan.members if member.point.label not in plan.dropped]
    sweep = dataclasses.replace(plan.sweep, points=points)
    return dataclasses.replace(plan, sweep=sweep, members=members)


def _require_checked_points(name: str, sweep: Sweep) -> None:
    """A verdict needs both sides of every check, unless the whole sweep is dropped."""
    names = {text for point in sweep.points for text in (point.label, point.group)}
    for check in sweep.checks if sweep.points else ():
        for side in (check.higher, check.lower):
            require(
                not isinstance(side, str) or side in names,
                f"A check of sweep {name} compares {side!r}, so that cannot be dropped. Run the "
                "sweep without that check first, or drop all of its points.",
            )


def _read_whole(path: files.Path) -> Plan:
    try:
        fields = migrations.manifest(files.read_json(path))
        former_defaults = fields.pop("kept")
        common = fields.pop("common")
        dropped = fields.pop("dropped")
        points = []
        members = []
        for entry in fields.pop("points"):
            config = settings.restored(entry.pop("config"))
            runs = entry.pop("runs")
            point = Point(**entry)
            points.append(point)
            for run in runs:
                point_folder = run["folder"].rpartition("/")[0]
                members.append(
                    PlannedRun(point, point_folder, config, run["seed"], run.get("tied", {}))
                )
        fields["checks"] = [Check(**check) for check in fields["checks"]]
        require(members, "It has no runs.")
        return Plan(path.stem, Sweep(points, **fields), members, common, former_defaults, dropped)
    except (ValueError, LookupError, TypeError, AttributeError, IsADirectoryError):
        raise UserError(f"{path} does not describe a sweep.") from None


def _text(plan: Plan) -> str:
    entries: dict[str, dict[str, Any]] = {}
    for member in plan.members:
        point = member.point
        if point.label not in entries:
            entries[point.label] = dataclasses.asdict(point) | {
                "changes": {key: member.point_config[key] for key in point.changes},
                "config": member.point_config.to_dict(),
                "runs": [],
            }
        run = {"seed": member.seed, "folder": member.folder, "tied": member.seed_values}
        entries[point.label]["runs"].append(run)
    fields = dataclasses.asdict(dataclasses.replace(plan.sweep, points=(), base={}))
    del fields["base"]
    fields["points"] = list(entries.values())
    fields["kept"] = plan.former_defaults
    fields["common"] = plan.common
    fields["dropped"] = plan.dropped
    return json.dumps(fields, indent=2, default=lambda number: number.tolist()) + "\n"


def _manifests(root: files.Path) -> list[files.Path]:
    paths = files.children(root / "sweeps")
    return [path for path in paths if path.suffix == ".json" and not path.name.startswith(".")]


def _path(root: files.Path, name: str) -> files.Path:
    return root / "sweeps" / f"{name}.json"
