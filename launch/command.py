"""`emergent-icl launch`: start a job, show it or stop it. Each `run` returns what to print."""

import dataclasses
import math
import pathlib
import shlex
import tempfile
import time

from emergent_icl.errors import UserError, log, require
from emergent_icl.launch import bundle, gcloud, supervisor
from emergent_icl.launch.gcloud import Place, Resource
from emergent_icl.launch.job import Job
from emergent_icl.launch.mailbox import Mailbox
from emergent_icl.launch.slices import Slice
from emergent_icl.storage import files, locks

_MOST_IDLE_SLICES = 4  # How many slices in a row may be lost without progress, before giving up.
_LOST = ("interrupted", "unhealthy")  # The outcomes of a slice that was granted and then lost.
# What the user is told of each outcome but "finished".
_ENDINGS = {
    "failed": "The job failed.",
    "hung": "The job made no progress. If it was only slow, raise --stall_minutes.",
    "silent": "The workers fell silent, or never ran their startup script.",
    "stopped": "The job was stopped. The same command resumes it.",
    "expired": "The job has used its --max_hours. The same command resumes it.",
    "no_progress": f"{_MOST_IDLE_SLICES} slices in a row were interrupted before any progress.",
    "refused": "No slice was granted.",
    "deleted": "The slice was deleted by someone else, or by workers that cannot use the bucket.",
}


@dataclasses.dataclass(frozen=True)
class Start:
    """Runs a job to its end, or attaches to it."""

    place: Place
    job: Job
    tpu: Slice
    stall_seconds: int

    def run(self) -> str:
        if self.place.find_resource():
            log(f"Attaching to {self.place.name}.")
            self._supervise()
        else:
            self.job.require_compatible()
            if not self.job.is_finished():
                self._supervise()
        return f"Finished. The results are in {self.job.workdir}."

    def _supervise(self) -> None:
        """Follows the job to its end, with a new slice for each that is lost."""
        ever_granted = False
        idle_slices = 0
        seconds_left = self.tpu.max_seconds or math.inf
        with tempfile.TemporaryDirectory() as scratch:
            while True:
                resource = self.place.find_resource() or self._request(
                    pathlib.Path(scratch), seconds_left
                )
                outcome, seconds_left = self._watch_and_release(resource, seconds_left)
                ever_granted = ever_granted or outcome in _LOST
                # After a first slice, a refusal means a lack of capacity, and is worth retrying.
                if not ever_granted or outcome not in (*_LOST, "refused"):
                    break
                report = resource.mailbox.report()
                if report.progress:
                    idle_slices = 0
                elif report.state != "requested" or outcome == "unhealthy":  # It cost money.
                    idle_slices += 1
                if report.stop_ordered:
                    outcome = "stopped"
                    break
                if idle_slices == _MOST_IDLE_SLICES:
                    outcome = "no_progress"
                    break
                if seconds_left < 2 * bundle.GRACE_SECONDS:
                    outcome = "expired"
                    break
                if outcome == "refused":
                    time.sleep(2 * supervisor.LONGEST_PAUSE)
                else:
                    log("The job was interrupted. It will resume from its last checkpoint.")
        if outcome != "finished":
            raise OSError(f"{_ENDINGS[outcome]}\n{resource.mailbox.logs()}".strip())

    def _watch_and_release(self, resource: Resource, seconds_left: float) -> tuple[str, float]:
        """Returns one slice's outcome, and how many of the seconds are then left."""
        require(
            resource.node == self.place.node(self.job.digest),
            f"{self.place.name} is running another job. Use that job's command, add --stop, or "
            "choose another --name.",
        )
        outcome, seconds_left = supervisor.watch(self.place, resource, seconds_left)
        if outcome == "expired" and resource.mailbox.report().live:
            Stop(self.place).run()  # The workers were started with a higher --max_hours.
        supervisor.release(self.place, resource)
        return outcome, seconds_left

    def _request(self, scratch: pathlib.Path, seconds_left: float) -> Resource:
        """Uploads the job to a new mailbox, and requests a slice to run it."""
        archive = scratch / "bundle.tar.gz"
        if not archive.exists():  # Packed once, so every slice of one launch gets the same code.
            self.place.require_right_to_delete(self.tpu.service_account)
            # Refuse a run that is training elsewhere. A sweep would just skip such runs.
            if self.job.command == "train":
                with locks.claim(self.job.workdir, patient=True) as held:
                    held.check()
            bundle.write(archive, self.job)
        mailbox = Mailbox.new(self.job.mailboxes, files.as_path(archive), self.stall_seconds)
        address = str(mailbox.path)
        tpu = self.tpu._replace(max_seconds=round(min(seconds_left, self.tpu.max_seconds)))
        script = bundle.script(self.job, self.place, address, self.stall_seconds, tpu.max_seconds)
        (scratch / "startup").write_bytes(script)
        (scratch / "shutdown").write_text(bundle.SHUTDOWN)
        try:
            gcloud.run(self.place.create(self.job.digest, tpu, address, str(scratch)))
        except OSError:
            # The slice may exist all the same: the reply was lost, or another launcher was first.
            found = self.place.find_resource()
            if not found or found.mailbox != mailbox:
                files.remove(mailbox.path)
            if not found:
                raise
            return found
        log(f"Requested {self.place.name}. The job now goes on without this command.")
        return Resource("CREATING", self.place.node(self.job.digest), mailbox)


@dataclasses.dataclass(frozen=True)
class Show:
    """Shows a job's state or its logs. Once the slice has gone, `job` is needed to find them."""

    place: Place
    logs: bool
    job: Job | None = None

    def run(self) -> str:
        if resource := self.place.find_resource():
            mailbox = resource.mailbox
        elif self.job is None:
            return f"{self.place.name}: no slice. Add the job's command, after --, to see its end."
        elif earlier := files.children(self.job.mailboxes):
            mailbox = Mailbox(earlier[-1])
        else:
            return f"{self.place.name}: no slice, never launched."
        summary = supervisor.summary(self.place, resource, mailbox.report())
        return f"{summary}\n{mailbox.logs()}".strip() if self.logs else summary


@dataclasses.dataclass(frozen=True)
class Stop:
    """Lets a job save, and releases its slice."""

    place: Place

    def run(self) -> str:
        resource = self.place.find_resource()
        if resource is None:
            return f"{self.place.name}: no slice"
        mailbox = resource.mailbox
        deadline = time.monotonic() + bundle.GRACE_SECONDS
        try:
            mailbox.order("stop")
            for _ in supervisor.polls():
                is_saving = resource.state in supervisor.HELD_STATES and mailbox.report().live
                if not is_saving or time.monotonic() > deadline:
                    break
        except (OSError, UserError) as error:
            log(f"{error}\nThe job may not have saved; it will resume from its last checkpoint.")
        supervisor.release(self.place, resource)
        return f"{self.place.name}: stopped"


Request = Start | Show | Stop


def dry_run(request: Request) -> str:
    """Returns the commands that a request would run."""
    place = request.place
    commands = [place.describe()]
    notes = []
    if isinstance(request, Start):
        job = request.job
        mailbox = f"{job.mailboxes}/N"
        commands += [*place.policies(), place.create(job.digest, request.tpu, mailbox, "SCRIPTS")]
        commands.append(place.health(place.node(job.digest)))
        notes = [f"Sent to {mailbox}: {item}" for item in ("emergent_icl", *job.shipped.values())]
        notes += [f"Each worker runs: {shlex.join(['emergent-icl', *job.arguments])}"]
    if not isinstance(request, Show):
        commands.append(place.delete())
    comments = [f"# {line}" for note in notes for line in note.splitlines()]
    return "\n".join([*map(shlex.join, commands), *comments])
