"""`emergent-icl launch`: run a job, or show or stop one. Each is a typed request."""

import dataclasses
import pathlib
import shlex
import tempfile
import time

from emergent_icl import claims, files
from emergent_icl.errors import UserError, require, tell
from emergent_icl.launch import bundle, gcloud, supervisor
from emergent_icl.launch.gcloud import Command, Place, Resource
from emergent_icl.launch.job import Job
from emergent_icl.launch.mailbox import Mailbox
from emergent_icl.launch.slices import Slice

_ENDINGS = {
    "failed": "The job failed.",
    "hung": "The job made no progress for --stall_minutes={minutes:g}.",
    "silent": "The workers fell silent, or never ran their startup script.",
    "stopped": "The job was stopped. The same command resumes it.",
    "refused": "No slice was granted.",
    "deleted": "The slice was deleted: by someone else, or by workers whose service account cannot "
    "use the bucket. The same command resumes the job.",
}


@dataclasses.dataclass(frozen=True)
class Start:
    """Runs a job to its end, or attaches to it. Without progress, it ends in `stall_minutes`."""

    place: Place
    job: Job
    tpu: Slice
    stall_minutes: float

    def commands(self) -> list[Command]:
        create = self.place.create(self.job.digest, self.tpu, f"{self.job.mailboxes}/N", "SCRIPT")
        return [self.place.describe(), *self.place.policies(), create, self.place.delete()]

    def run(self) -> str:
        if _ours(self.place):
            tell(f"Attaching to {self.place.name}.")
        elif self.job.is_finished():
            self.job.require_compatible()
            return f"Finished. The results are in {self.job.workdir}."
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcome, mailbox = self._supervise(pathlib.Path(scratch))
            except KeyboardInterrupt:
                tell(
                    f"Detached. If {self.place.name} has been requested, it runs its job and then "
                    "releases itself. The same command attaches again; with --stop it ends the job."
                )
                raise
        if outcome == "finished":
            return f"Finished. The results are in {self.job.workdir}."
        logs = mailbox.logs() if outcome in ("failed", "hung", "silent") else ""
        raise OSError(f"{_ENDINGS[outcome].format(minutes=self.stall_minutes)}\n{logs}".strip())

    def _supervise(self, scratch: pathlib.Path) -> tuple[str, Mailbox]:
        first = True
        while True:
            found = _ours(self.place)
            resource = found or self._request(scratch)
            require(
                resource.node == self.place.node(self.job.digest),
                f"{self.place.name} is running another job. Use that job's command, add --stop, "
                "or choose another --name.",
            )
            outcome = supervisor.watch(self.place, resource, 60 * self.stall_minutes)
            supervisor.release(self.place, resource)
            mailbox = supervisor.mailbox_of(resource)
            files.remove(mailbox.bundle)
            if outcome == "refused" and not first:  # Once granted, so only capacity is short.
                time.sleep(2 * supervisor.LONGEST_PAUSE)
            elif outcome != "interrupted":
                return outcome, mailbox
            tell("The job was interrupted. It will resume from its last checkpoint.")
            first = False

    def _request(self, scratch: pathlib.Path) -> Resource:
        archive, script = scratch / "bundle.tar.gz", scratch / "startup.sh"
        if not archive.exists():  # Every slice of one launch gets the same code.
            self.job.require_compatible()
            self.place.require_right_to_delete(self.tpu.service_account)
            if self.job.command == "train":  # The runs of a sweep are shared out by their claims.
                self._require_only_writer()
            bundle.write(archive, self.job)
        mailbox = Mailbox.new(self.job.mailboxes)
        address, stall_seconds = str(mailbox.path), round(60 * self.stall_minutes)
        script.write_bytes(bundle.script(self.job, self.place, address, stall_seconds).encode())
        files.copy_tree(files.as_path(archive), mailbox.bundle)
        mailbox.order("run")
        try:
            gcloud.run(self.place.create(self.job.digest, self.tpu, address, str(script)))
        except OSError:
            found = _ours(self.place)  # The answer was lost, or another launcher was first.
            if not found or found.mailbox != address:
                files.remove(mailbox.path)
            if not found:
                raise
            return found
        tell(f"Requested {self.place.name}. The job now goes on without this command.")
        return Resource("CREATING", self.place.node(self.job.digest), address, False, "")

    def _require_only_writer(self) -> None:
        """A slice that is still in the queue holds no claim, so its place is noted as well."""
        note = self.job.workdir / ".launch" / "writer.json"
        if note.exists() and (other := Place(**files.read_json(note))) != self.place:
            resource = other.look()
            require(
                not resource or not resource.mailbox.startswith(f"{note.parent}/"),
                f"{self.job.workdir} belongs to the job --name={other.name} --zone={other.zone} "
                f"--project={other.project}. End that with --stop first, or use another --workdir.",
            )
        with claims.claim(self.job.workdir, patient=True):
            files.write_json(note, dataclasses.asdict(self.place))


@dataclasses.dataclass(frozen=True)
class Show:
    """Shows a job's state or its logs. Once the slice has gone, only `job` leads to them."""

    place: Place
    logs: bool
    job: Job | None = None

    def commands(self) -> list[Command]:
        return [self.place.describe()]

    def run(self) -> str:
        if resource := _ours(self.place):
            mailbox = supervisor.mailbox_of(resource)
        elif self.job is None:
            return f"{self.place.name}: no slice. Add the job's command, after --, to see its end."
        elif earlier := files.children(self.job.mailboxes):
            mailbox = Mailbox(earlier[-1])
        else:
            return f"{self.place.name}: no slice, never launched."
        state = resource.state if resource else "no slice"
        summary = supervisor.summary(self.place, state, mailbox.report())
        return f"{summary}\n{mailbox.logs()}".strip() if self.logs else summary


@dataclasses.dataclass(frozen=True)
class Stop:
    """Lets a job save, and releases its slice."""

    place: Place

    def commands(self) -> list[Command]:
        return [self.place.describe(), self.place.delete()]

    def run(self) -> str:
        resource = _ours(self.place)
        if resource is None:
            return f"{self.place.name}: no slice"
        mailbox = supervisor.mailbox_of(resource)
        try:
            mailbox.order("stop")
            deadline = time.monotonic() + bundle.GRACE_SECONDS
            for _ in supervisor.pauses():
                live = resource.state == "ACTIVE" and mailbox.report().live
                if not live or time.monotonic() > deadline:
                    break
        except (OSError, UserError) as error:
            tell(f"{error}\nThe job may not have saved; it will resume from its last checkpoint.")
        supervisor.release(self.place, resource)
        return f"{self.place.name}: stopped"


Request = Start | Show | Stop


def rehearse(request: Request) -> str:
    """Returns the commands that a request would run."""
    lines = [shlex.join(command) for command in request.commands()]
    if isinstance(request, Start):
        job = request.job
        notes = [f"The code is uploaded to {job.mailboxes}/N/bundle.tar.gz."]
        notes += [f"So is {source}, as {target}." for target, source in job.shipped.items()]
        notes += [f"On each worker, SCRIPT runs: {shlex.join(['emergent-icl', *job.arguments])}"]
        lines += [f"# {line}" for note in notes for line in note.splitlines()]
    return "\n".join(lines)


def _ours(place: Place) -> Resource | None:
    resource = place.look()
    require(
        resource is None or place.owns(resource),
        f"A queued resource named {place.name} exists, and emergent-icl did not create it. It is "
        "left alone: choose another --name.",
    )
    return resource
