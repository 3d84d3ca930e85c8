"""Trains the runs of sweeps: each once, a device or core to each, and only those not yet done.

Hosts share nothing but the work directory. Each goes down the same list, and takes the runs that
nobody has claimed.
"""

import contextlib
import os
from collections.abc import Callable, Sequence

import jax

from emergent_icl.data import bank
from emergent_icl.data.memo import Memo
from emergent_icl.errors import require, tell
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files
from emergent_icl.training import devices
from emergent_icl.training.devices import Devices
from emergent_icl.training.sweeping import forecast, manifests, preflight, workers
from emergent_icl.training.sweeping.dispatch import Dispatch
from emergent_icl.training.sweeping.workers import DONE, Worker
from emergent_icl.training.sweeps import Member, Plan

Shard = tuple[int, int]  # Which part, and of how many.
_BYTES_PER_PROCESS = 1_200_000_000  # The libraries and compiled programs, before data and model.


def shard_of(text: str) -> Shard:
    index, _, count = text.partition("/")
    require(
        index.isdecimal() and count.isdecimal() and int(index) < int(count),
        f"--shard={text} must be I/N with I from 0 to N - 1, such as 0/4.",
    )
    return int(index), int(count)


def members_of(plans: Sequence[Plan], shard: Shard = (0, 1)) -> list[Member]:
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
) -> None:
    """Trains the plans' runs.

    Args:
      parallel: Runs at a time on this host; 0 for one on each device, or on each core of a CPU.
      prepare: Loads the user's code in a worker process.
      spread: Train one run at a time, over all devices of all hosts. So do hosts that have
        joined one JAX cluster, since they can only stop together.
      among_hosts: Stay until the runs that other hosts hold are done, and take over any they leave.
    """
    require(0 <= parallel <= 1_024, f"--parallel={parallel} must be between 0 and 1,024.")
    require(parallel <= 1 or not spread, "--spread trains one run at a time. Drop --parallel.")
    root, memo = files.as_path(workdir), Memo()
    if not spread:  # A CPU's sums round by its number of threads, so a run gets one anywhere.
        os.environ["PJRT_NPROC"] = "1"
    spread = spread or jax.process_count() > 1
    places = [Devices.everything(plans[0].members[0].shared)] if spread else Devices.each()
    first = places[0]

    def pending_folders() -> list[str]:
        preflight.check_directory(root, [manifests.merged(root, plan) for plan in plans])
        return [m.folder for m in _placed(root, plans, shard) if _state(root, m) not in DONE]

    folders = set(first.on_lead(pending_folders))
    own_processes = not spread and first.platform == "cpu" and len(places) == 1
    count = min(parallel or (devices.cores() if own_processes else len(places)), len(folders))
    with contextlib.ExitStack() as stack:
        team: list[Worker] = []
        if own_processes and count > 1:  # They start during the checks.
            for _ in range(count if parallel else _affordable(count, 0)):
                team.append(stack.enter_context(contextlib.closing(workers.Child(prepare))))
        memory, flops = first.on_lead(lambda: _admit(root, plans, first, memo))
        while not parallel and len(team) > _affordable(count, memory):
            team.pop().close()
        for index in range(0 if team else count):
            team.append(workers.Local(places[index % len(places)], memo))
        homes = first.on_lead(lambda: [m.home for m in _placed(root, plans, shard)])
        members = [m.at(home) for m, home in zip(members_of(plans, shard), homes)]
        pending = [member for member in members if member.folder in folders]
        if pending:
            done = first.on_lead(lambda: [_reached(root, member) for member in pending])
            left = [(member, member.shared.steps - step) for member, step in zip(pending, done)]
            cost = forecast.describe(left, flops, len(team), first, memo)
            first.on_lead(lambda: tell(cost))
        Dispatch(root, pending, first, wait_for_others=among_hosts).run(team)


def _admit(
    root: files.Path, plans: Sequence[Plan], on: Devices, memo: Memo
) -> tuple[int, dict[str, float]]:
    """Checks the command against all that the directory holds, and only then adds it."""
    needs = preflight.check_runs(root, [manifests.merged(root, p) for p in plans], on, memo)
    manifests.add(root, plans)
    return needs


def _affordable(count: int, memory: int) -> int:
    return max(1, min(count, bank.free_bytes() // (_BYTES_PER_PROCESS + memory)))


def _placed(root: files.Path, plans: Sequence[Plan], shard: Shard) -> list[Member]:
    """Returns the command's runs, in the folders that earlier commands gave their points."""
    homes: dict[str, str] = {}
    for plan in plans:
        earlier = {m.point.label: m.home for m in manifests.merged(root, plan).members}
        homes |= {member.home: earlier[member.point.label] for member in plan.members}
    return [member.at(homes[member.home]) for member in members_of(plans, shard)]


def _state(root: files.Path, member: Member) -> str:
    return RunDir(root / member.folder).state(member.shared.steps)


def _reached(root: files.Path, member: Member) -> int:
    return max([0, *RunDir(root / member.folder).saved_steps()])
