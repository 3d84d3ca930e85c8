"""Every gcloud command that a launch uses, and how its answer is read."""

import dataclasses
import json
import re
import shlex
import shutil
import subprocess
from typing import NamedTuple

from emergent_icl.errors import require
from emergent_icl.launch.slices import Slice

Command = list[str]
_TIMEOUT_SECONDS = 600


class GcloudError(OSError):
    """A gcloud command failed."""


class Resource(NamedTuple):
    """A queued resource. `by_user` tells a deletion from a preemption, which share states."""

    state: str
    node: str
    by_user: bool
    failure: str


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a job runs: the name of its queued resource, its zone and its project."""

    name: str
    zone: str
    project: str

    def node(self, digest: str) -> str:
        """Names a job's VMs. The name marks the resource as ours, and says which job it runs."""
        return f"{self.name}-eicl-{digest[:8]}"

    def owns(self, resource: Resource) -> bool:
        return bool(re.fullmatch(re.escape(self.node("")) + "[0-9a-f]{8}", resource.node))

    def create(self, node: str, tpu: Slice, spot: bool, service_account: str) -> Command:
        return self._tpus(
            *("queued-resources", "create", self.name, f"--node-id={node}"),
            *(f"--accelerator-type={tpu.accelerator}", f"--runtime-version={tpu.runtime}"),
            *["--spot"] * spot,
            *[f"--service-account={service_account}"] * bool(service_account),
        )

    def describe(self) -> Command:
        return self._tpus("queued-resources", "describe", self.name, "--format=json")

    def delete(self) -> Command:
        return self._tpus("queued-resources", "delete", self.name, "--force", "--quiet", "--async")

    def ship(self, node: str, archive: str) -> Command:
        return self._tpus("tpu-vm", "scp", archive, f"{node}:{node}.tar.gz", "--worker=all")

    def start(self, node: str) -> Command:
        """Unpacks and starts the job unless it has been started: SSH reruns commands."""
        unpack = f"rm -rf {node} && mkdir {node} && tar -xzf {node}.tar.gz -C {node}"
        once = f"test -e {node}/started || ({unpack} && bash {node}/worker.sh start)"
        return self._ssh(node, f"flock -o {node}.lock sh -c {shlex.quote(once)}")

    def ask(self, node: str, request: str) -> Command:
        """Runs `worker.sh state`, `logs` or `stop` on every worker."""
        ask = f"bash {node}/worker.sh {request}"
        return self._ssh(node, f"if test -e {node}/started; then {ask}; else echo state: new; fi")

    def look(self) -> Resource | None:
        try:
            found = json.loads(run(self.describe()))
        except GcloudError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise
        state, nodes = found["state"], found.get("tpu", {}).get("nodeSpec", [{}])
        failure = state.get("failedData", {}).get("error", {}).get("message", "")
        by_user = state.get("stateInitiator") == "USER"
        return Resource(state["state"], nodes[0].get("nodeId", ""), by_user, failure)

    def _ssh(self, node: str, command: str) -> Command:
        return self._tpus("tpu-vm", "ssh", node, "--worker=all", f"--command={command}")

    def _tpus(self, *words: str) -> Command:
        where = (f"--zone={self.zone}", f"--project={self.project}")
        return ["gcloud", "compute", "tpus", *words, *where]


def upload(url: str) -> Command:
    return ["gcloud", "storage", "cp", "-", url]


def download(url: str) -> Command:
    return ["gcloud", "storage", "cat", url]


def read(url: str) -> str:
    """Returns a bucket's file, or nothing if there is none."""
    try:
        return run(download(url))
    except GcloudError as error:
        if "matched no objects" in str(error):
            return ""
        raise


def run(command: Command, text: str = "") -> str:
    program = shutil.which(command[0])
    require(program, "gcloud is not on PATH. Install the Google Cloud CLI, or use --dry_run.")
    limit = None if "scp" in command else _TIMEOUT_SECONDS
    failed = f"{' '.join(command[:5])} failed"
    try:
        done = subprocess.run(
            [str(program), *command[1:]],
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        raise GcloudError(f"{failed}: no answer in {limit} seconds") from None
    if done.returncode:
        raise GcloudError(f"{failed}: {done.stderr.strip()[-800:]}")
    return done.stdout
