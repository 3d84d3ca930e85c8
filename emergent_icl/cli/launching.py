"""Turns the command after `launch`'s `--` into the workers' own, with the files that it needs."""

import ast
import dataclasses
import os
import pathlib

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.cli import commands, flags
from emergent_icl.cli.flags import Invocation
from emergent_icl.errors import require
from emergent_icl.launch.job import PATH_SETTINGS, Job
from emergent_icl.runs.directory import RunDir
from emergent_icl.settings import plugins
from emergent_icl.storage import files
from emergent_icl.training import configs
from emergent_icl.training.sweeping import scheduler


def job_of(arguments: list[str], offline: bool = True) -> Job:
    """Parses a `train` or `sweep` command into a job for the workers.

    Args:
      arguments: What follows `launch`'s `--`.
      offline: Whether to leave the bucket unread. Otherwise a sweep that has begun is planned as
        its work directory records it.

    Returns:
      The job, in which each local path points to its copy on a worker.
    """
    require(
        arguments[:1] in (["train"], ["sweep"]),
        "launch needs a command: end with -- train ... or -- sweep ...",
    )
    call = flags.parse(commands.COMMANDS, arguments)
    given = call.flags
    workdir = files.as_path(given.workdir)
    for name in ("coordinator", "num_processes", "process_id", "list"):
        require(
            name not in given or given[name].value == given[name].default,
            f"--{name} has no place on a slice, whose hosts find each other and train. Drop it.",
        )
    shipped: dict[str, str] = {}  # Becomes `Job.shipped`. The next two calls add to it.
    call = _with_shipped_paths(call, shipped)
    worker_command = [call.command, "--distributed", *_worker_flags(call, shipped)]
    worker_command += [f"--config.{key}={value}" for key, value in call.overrides.items()]
    if call.command == "train":
        former_defaults = {} if offline else RunDir(workdir).former_defaults()
        config = settings.resolved(settings.changed(call.config, former_defaults, as_defaults=True))
        return Job("train", workdir, worker_command, shipped, {workdir: config})
    require(given.parallel <= 1 or not given.spread, "Give one of --spread and --parallel.")
    plans = commands.sweep_plans(call, "" if offline else given.workdir)
    members = scheduler.members_of(plans, scheduler.shard_of(given.shard))
    require(members, f"--shard={given.shard} holds no run.")
    for member in members:
        for key, path in _local_paths(member.point_config).items():
            require(path in shipped, f"A sweep over {key} needs gs:// paths, not {path}.")
    runs = {workdir / member.folder: member.config for member in members}
    return Job("sweep", workdir, worker_command, shipped, runs, plans, given.spread)


def _local_paths(config: ConfigDict) -> dict[str, str]:
    """Returns the settings that name a local file or folder."""
    paths = {key: path for key, path in settings.flatten(config).items() if key in PATH_SETTINGS}
    return {
        key: path
        for key, path in paths.items()
        if path and not files.is_remote(path) and not files.is_pretrained(path)
    }


def _with_shipped_paths(call: Invocation, shipped: dict[str, str]) -> Invocation:
    """Points each setting that names a local path to its copy on a worker."""
    changes = {}
    for key, path in _local_paths(call.config).items():
        source = files.as_path(path)
        require(source.exists(), f"{key}={path} does not exist.")
        changes[key] = f"files/{key}/{source.name}"
        shipped[changes[key]] = str(source)
    config = settings.changed(call.config, changes)
    return dataclasses.replace(call, config=config, overrides=call.overrides | changes)


def _worker_flags(call: Invocation, shipped: dict[str, str]) -> list[str]:
    """Repeats the flags that were given, with --config and --plugin pointing to shipped copies."""
    folders: list[pathlib.Path] = []  # Files that share a folder here also share one on a worker.

    def ship(name: str) -> str:
        if name in configs.shipped() or files.is_remote(name):
            return name
        source = pathlib.Path(name).expanduser().resolve()
        folders.append(source.parent)
        target = f"files/{folders.index(source.parent)}"
        for file in _needed_files(source):
            shipped[f"{target}/{file.relative_to(source.parent).as_posix()}"] = os.fspath(file)
        return f"{target}/{source.name}"

    words = []
    for name in call.flags:
        flag = call.flags[name]
        if not flag.present or name == "distributed":  # Workers always get --distributed.
            continue
        values = flag.value if isinstance(flag.value, list) else [flag.value]
        if name in ("config", "plugin"):
            values = [ship(str(value)) for value in values]
        words += [f"--{name}={value}" for value in values]
    return words


def _needed_files(source: pathlib.Path) -> set[pathlib.Path]:
    """Returns a config or plugin file, and the files beside it that it imports.

    That includes imports inside functions, which may not have run yet.
    """
    folder = source.parent
    if source.suffix.lower() == ".json":  # A saved config is read with its run's record.
        return {file for file in (source, folder / "run.json") if file.exists()}
    imported = [file for file in plugins.NEIGHBOURS.values() if file.is_relative_to(folder)]
    queue = [source, *imported]
    found = set()
    while queue:
        file = queue.pop()
        if file in found or not file.is_file():
            continue
        found.add(file)
        for name in _imports(file) - {"emergent_icl"}:
            queue += [folder / f"{name}.py", *(folder / name).rglob("*.py")]
    return found


def _imports(file: pathlib.Path) -> set[str]:
    """Returns the top-level name of each module that a Python file imports."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # Not valid Python, so the job cannot be importing it.
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}
