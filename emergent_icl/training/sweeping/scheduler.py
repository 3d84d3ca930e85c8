"""Trains the runs of sweeps: each once, a device or core to each, and only those not yet done.

Hosts share nothing but the work directory. Each goes down the same list, and takes the runs that
nobody has claimed.
"""

import contextlib
import dataclasses
import importlib.util
import math
import os
from collections.abc import Callable, Sequence

import jax

from emergent_icl.errors import log, require
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files, memory
from emergent_icl.training import cores, costs
from emergent_icl.training.devices import Devices, Stores
from emergent_icl.training.setup import Resources
from emergent_icl.training.sweeping import forecast, manifests, preflight, stacking, workers
from emergent_icl.training.sweeping.dispatch import Dispatch
from emergent_icl.training.sweeping.preflight import Needs
from emergent_icl.training.sweeping.workers import DONE, Worker
from emergent_icl.training.sweeps import Plan, PlannedRun

Shard = tuple[int, int]  # Which part, and of how many.
_BYTES_PER_PROCESS = 1_200_000_000  # The libraries and compiled programs, before data and model.


def shard_of(text: str) -> Shard:
    index, _, count = text.partition("/")
    require(
        index.isdecimal() and count.isdecimal() and int(index) < int(count),
        f"--shard={text} must be I/N with I from 0 to N - 1, such as 0/4.",
    )
    return int(index), int(count)


def members_of(plans: Sequence[Plan], shard: Shard = (0, 1)) -> list[PlannedRun]:
    """Returns the distinct runs, seed by seed, so that an unfinished sweep shows every point."""
    distinct = {member.folder: member for plan in plans for member in plan.members}
    return sorted(distinct.values(), key=lambda member: member.seed)[shard[0] :: shard[1]]


def listing(plans: Sequence[Plan], workdir: files.PathLike, shard: Shard = (0, 1)) -> str:
    root = files.as_path(workdir)
    members = _placed(root, plans, shard)
    return "\n".join(f"{_state(root, member):9} {member.folder}" for member in members)


def run(
    plans: Sequence[Plan],
    workdir: files.PathLike,
    parallel: int = 0,
    shard: Shard = (0, 1),
    prepare: Callable[[], object] = tuple,
    spread: bool = False,
    among_hosts: bool = False,
    stack: int = 0,
) -> None:
    """Trains the plans' runs.

    Args:
      plans: The sweeps.
      workdir: Where they are kept.
      parallel: Workers on this host; 0 for one on each device, or on each core of a CPU.
      shard: The part of the runs to train.
      prepare: Loads the user's code in a worker process.
      spread: Train one run at a time, over all devices of all hosts. So do hosts that have
        joined one JAX cluster, since they can only stop together.
      among_hosts: Stay until the runs that other hosts hold are done, and take over any they leave.
      stack: The most runs that a worker trains in one program. With 0 it is 1 on a CPU, and on an
        accelerator as many as suit its memory.
    """
    require(0 <= parallel <= 1_024, f"--parallel={parallel} must be between 0 and 1,024.")
    require(0 <= stack <= 1_024, f"--stack={stack} must be between 0 and 1,024.")
    require(parallel <= 1 or not spread, "--spread trains one run at a time. Drop --parallel.")
    require(stack <= 1 or not spread, "--spread trains one run at a time. Drop --stack.")
    root = files.as_path(workdir)
    if not spread:
        _one_thread_on_a_cpu()
    spread = spread or jax.process_count() > 1
    places = [Devices.everything()] if spread else Devices.each()
    resources = Resources(places[0])
    hosts = places[0].hosts

    def pending_folders() -> list[str]:
        preflight.check_directory(root, [manifests.merged(root, plan) for plan in plans])
        return [run.folder for run in _placed(root, plans, shard) if _state(root, run) not in DONE]

    folders = set(hosts.on_lead(pending_folders))
    on_cores = not spread and len(places) == 1 and places[0].platform == "cpu"
    count = min(parallel or (cores.available() if on_cores else len(places)), len(folders))
    with contextlib.ExitStack() as cleanup:
        team: list[Worker] = []
        if on_cores and count > 1:  # The processes start while this one makes its checks.
            for _ in range(count if parallel else _affordable(count, 0)):
                team.append(cleanup.enter_context(contextlib.closing(workers.Child(prepare))))
        admitted = hosts.on_lead(lambda: _admit(root, plans, resources))
        needs = {folder: Needs(*fields) for folder, fields in admitted.items()}

        point_folders = hosts.on_lead(
            lambda: [run.point_folder for run in _placed(root, plans, shard)]
        )
        placed = [run.at(folder) for run, folder in zip(members_of(plans, shard), point_folders)]
        pending = [run for run in placed if run.folder in folders]
        if not pending:
            return

        if stack or spread or places[0].platform == "cpu":
            sizes = dict.fromkeys(needs, max(stack, 1))
        else:
            room = costs.device_bytes(places[0]) / math.ceil(count / len(places))
            sizes = {folder: stacking.size_within(one, room) for folder, one in needs.items()}
        largest = max(
            2 * one.data_bytes + sizes[at] * one.training_bytes for at, one in needs.items()
        )
        while not parallel and len(team) > _affordable(count, largest):
            team.pop().close()
        for index in range(0 if team else count):
            team.append(
                workers.Local(dataclasses.replace(resources, devices=places[index % len(places)]))
            )

        stacks = stacking.divide(pending, needs, sizes, len(team))
        left = hosts.on_lead(lambda: {run.folder: _steps_left(root, run) for run in pending})
        own = dataclasses.replace(resources, stores=Stores())
        cost = forecast.describe(stacks, left, needs, min(len(team), len(stacks)), own)
        del own  # Its copy of the data leaves the device.
        hosts.on_lead(lambda: log(cost))
        Dispatch(root, stacks, hosts, wait_for_others=among_hosts).run(team)


def _one_thread_on_a_cpu() -> None:
    """A CPU's sums round by its number of threads, so each run gets one, on any machine.

    JAX reads the variable when it starts. On an accelerator it would also limit compilation to one
    thread, so it is set beforehand only if JAX has no plugin for one.
    """
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if not has_plugin or jax.default_backend() == "cpu":
        os.environ["PJRT_NPROC"] = "1"


def _admit(root: files.Path, plans: Sequence[Plan], resources: Resources) -> dict[str, Needs]:
    """Checks the command against all that the directory holds, and only then adds it."""
    needs = preflight.check_runs(root, [manifests.merged(root, plan) for plan in plans], resources)
    manifests.add(root, plans)
    return needs


def _affordable(count: int, bytes_each: int) -> int:
    """Returns how many of `count` worker processes fit in the free memory."""
    return max(1, min(count, memory.free_bytes() // (_BYTES_PER_PROCESS + bytes_each)))


def _placed(root: files.Path, plans: Sequence[Plan], shard: Shard) -> list[PlannedRun]:
    """Returns the command's runs, in the folders that earlier commands gave their points."""
    homes: dict[str, str] = {}
    for plan in plans:
        earlier = {m.point.label: m.point_folder for m in manifests.merged(root, plan).members}
        homes |= {member.point_folder: earlier[member.point.label] for member in plan.members}
    return [member.at(homes[member.point_folder]) for member in members_of(plans, shard)]


def _state(root: files.Path, member: PlannedRun) -> str:
    return RunDir(root / member.folder).state(member.point_config.steps)


def _steps_left(root: files.Path, run: PlannedRun) -> int:
    return run.point_config.steps - max([0, *RunDir(root / run.folder).saved_steps()])
