"""Every gcloud command that a launch or a worker uses, and how its answer is read."""

import dataclasses
import json
import re
import shutil
import subprocess
from typing import Any, NamedTuple

from emergent_icl.errors import log, require
from emergent_icl.launch.mailbox import Mailbox
from emergent_icl.launch.slices import Slice
from emergent_icl.storage import files

Command = list[str]
# The fields of a `Slice` that become gcloud flags of the same name.
_PASSED_ON = ("spot", "reserved", "network", "subnetwork", "internal_ips", "service_account")
_QUEUE = "queued-resources"
# The predefined roles that can delete a slice, and every custom role, which might.
_MAY_DELETE = r"roles/(owner|editor|admin|writer|tpu\.admin|tpu\.editor)|(?!roles/).*"


class Resource(NamedTuple):
    """A queued resource: Cloud TPU's record of a request for a slice.

    Attributes:
      state: Cloud TPU's, such as ACTIVE, or MAINTENANCE for an active slice under maintenance.
      node: The name of its VMs.
      mailbox: Where its workers report.
      by_user: Whether a person caused the state. A deletion and a preemption look alike otherwise.
      failure: Why the request failed, if it did.
    """

    state: str
    node: str
    mailbox: Mailbox
    by_user: bool = False
    failure: str = ""


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a job runs: the name of its queued resource, its zone and its project.

    The methods that return a `Command` only build it. `run` runs one.
    """

    name: str
    zone: str
    project: str

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", self.name),
            f"--name={self.name} must be up to 40 lower-case letters, digits and inner hyphens, "
            "starting with a letter.",
        )

    def node(self, digest: str) -> str:
        """Names a job's VMs. The name marks the resource as ours, and says which job it runs."""
        return f"{self.name}-eicl-{digest}"

    def create(self, digest: str, tpu: Slice, mailbox: str, scripts: str) -> Command:
        """Requests a slice. `scripts` is a folder that holds `startup` and `shutdown`."""
        flags = [
            f"--node-id={self.node(digest)}",
            f"--accelerator-type={tpu.accelerator}",
            f"--runtime-version={tpu.runtime}",
            f"--description={mailbox}",
            # ^|^ has gcloud split the list at | and not at commas, which a path may hold.
            f"--metadata-from-file=^|^startup-script={scripts}/startup"
            f"|shutdown-script={scripts}/shutdown",
        ]
        for name in _PASSED_ON:
            flag = "--" + name.replace("_", "-")
            value = getattr(tpu, name)
            if value is True:
                flags.append(flag)
            elif value:
                flags.append(f"{flag}={value}")
        command = self._tpus(_QUEUE, "create", self.name, *flags)
        if not tpu.flex_start:
            return command
        cap = ["--provisioning-model=flex-start", f"--max-run-duration={tpu.max_seconds}s"]
        return ["gcloud", "alpha", *command[1:], *cap]

    def health(self, node: str) -> Command:
        return self._tpus("tpu-vm", "describe", node, "--format=value(health)")

    def describe(self) -> Command:
        return self._tpus(_QUEUE, "describe", self.name, "--format=json")

    def delete(self, suffix: str = "") -> Command:
        return self._tpus(_QUEUE, "delete", self.name + suffix, "--force", "--quiet", "--async")

    def policies(self) -> list[Command]:
        """Reads the project's number, and the IAM policies that apply to the project."""
        verbs = ("describe", "get-ancestors-iam-policy")
        return [["gcloud", "projects", verb, "--format=json", "--", self.project] for verb in verbs]

    def find_resource(self) -> Resource | None:
        """Asks Cloud TPU for the queued resource of this name. Returns None if there is none."""
        found = json.loads(run(self.describe(), allowed_error="NOT_FOUND") or "null")
        if found is None:
            return None
        state = found["state"]
        spec = found.get("tpu", {}).get("nodeSpec", [{}])[0]
        node = spec.get("nodeId", "")
        address = spec.get("node", {}).get("description", "")  # `create` puts the mailbox there.
        require(
            node.startswith(self.node("")) and address,
            f"A queued resource named {self.name} exists, and emergent-icl did not create it. It "
            "is left alone: choose another --name.",
        )
        health = ""
        if state["state"] == "ACTIVE":
            health = run(self.health(node), allowed_error="ERROR")
        return Resource(
            "MAINTENANCE" if "MAINTENANCE" in health else state["state"],
            node,
            Mailbox(files.as_path(address)),
            by_user=state.get("stateInitiator") == "USER",
            failure=state.get("failedData", {}).get("error", {}).get("message", ""),
        )

    def require_right_to_delete(self, account: str) -> None:
        """Raises UserError if the IAM policy shows that the workers could not delete their slice.

        The policy cannot prove that they can, so the workers also test it when they boot.
        """
        try:
            project, ancestors = (json.loads(run(command)) for command in self.policies())
        except OSError:
            return log("You may not read who can delete slices. The workers will check at boot.")
        account = account or f"{project['projectNumber']}-compute@developer.gserviceaccount.com"
        bindings = [
            binding for level in ancestors for binding in level["policy"].get("bindings", ())
        ]
        require(
            any(_may_grant(binding, account) for binding in bindings),
            f"The workers run as {account}, which may not delete their slice, so it would cost "
            f"money for ever. Run: gcloud projects add-iam-policy-binding {self.project} "
            f"--member=serviceAccount:{account} --role=roles/tpu.admin",
        )

    def _tpus(self, *words: str) -> Command:
        where = (f"--zone={self.zone}", f"--project={self.project}")
        return ["gcloud", "compute", "tpus", *words, *where]


def _may_grant(binding: dict[str, Any], account: str) -> bool:
    """Whether an IAM binding might let the account delete. Any group might include it."""
    members = binding.get("members", ())
    groups = any(member.startswith(("group:", "principalSet:")) for member in members)
    included = groups or f"serviceAccount:{account}" in members
    return included and bool(re.fullmatch(_MAY_DELETE, binding["role"]))


def run(command: Command, allowed_error: str = "") -> str:
    """Returns the command's output, and raises OSError on any failure but `allowed_error`."""
    program = shutil.which(command[0])
    require(program, "gcloud is not on PATH. Install the Google Cloud CLI, or use --dry_run.")
    words = [str(program), *command[1:]]
    failed = f"{' '.join(command[:5])} failed"
    try:
        done = subprocess.run(words, input="", capture_output=True, errors="replace", timeout=600)
    except subprocess.TimeoutExpired as error:
        raise OSError(f"{failed}: no answer in {error.timeout:.0f} seconds") from None
    if done.returncode and not (allowed_error and allowed_error in done.stderr):
        raise OSError(f"{failed}: {done.stderr.strip()[:800]}")
    return done.stdout
