"""Sees a job through: requests its slice, starts it, watches it, and releases the slice.

Nothing is remembered between launches. The queued resource, the workers and the job's mailbox say
all there is to know, so attaching to a job is the same loop as starting one.
"""

import dataclasses
import re
import shlex
import time
from collections.abc import Iterator

from emergent_icl.errors import UserError, require, tell
from emergent_icl.launch import gcloud
from emergent_icl.launch.gcloud import GcloudError, Place, Resource

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # Seconds between looks.
_ATTEMPTS = 5
_ENDED = ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
_OUTCOMES = ("finished", "failed", "stopped", "interrupted")


def pauses() -> Iterator[None]:
    """Yields at once, and then after longer and longer waits."""
    pause = FIRST_PAUSE
    while True:
        yield
        time.sleep(pause)
        pause = min(1.3 * pause, LONGEST_PAUSE)


def workers(place: Place, node: str) -> tuple[str, str]:
    """Returns the state of the job as a whole, and its last line of progress."""
    answer = gcloud.run(place.ask(node, "state"))
    states = set(re.findall(r"state: (\w+)", answer))
    progress = max(re.findall(r"progress: (.*)", answer), default="")  # The lead's sorts last.
    if not states:
        raise GcloudError("the workers did not answer")
    if "new" in states:  # Half a start cannot be completed: the code may have changed since.
        return "new" if len(states) == 1 else "lost", progress
    # One worker's interruption makes the others fail.
    order = ("stopped", "interrupted", "lost", "failed", "running", "finished")
    return next(state for state in order if state in states), progress


def release(place: Place, node: str) -> None:
    """Deletes the queued resource if it is still this job's, and waits until it has gone."""
    failures, asked, told = 0, False, False
    for _ in pauses():
        try:
            resource = place.look()
            if resource is None or resource.node != node:
                return tell(f"Released {place.name}.")
            if resource.state in ("CREATING", "PROVISIONING") and not told:
                tell(f"{place.name} cannot be deleted while it is {resource.state}. Waiting.")
                told = True
            if not asked and resource.state not in ("CREATING", "PROVISIONING", "SUSPENDING"):
                if resource.state != "DELETING":
                    gcloud.run(place.delete())
                asked = True
            elif asked and resource.state == "SUSPENDED":
                asked = False
        except GcloudError as error:
            failures += 1
            if failures == _ATTEMPTS:
                raise GcloudError(f"{error}\n{left_running(place)}") from None


def left_running(place: Place) -> str:
    return (
        f"The slice {place.name} MAY STILL BE RUNNING, and costs money until it is deleted:\n"
        f"  {shlex.join(place.delete())}"
    )


@dataclasses.dataclass
class Supervisor:
    place: Place
    node: str
    create: gcloud.Command
    archive: str
    mailbox: str
    idle: bool = False  # The slice is requested, and no job is there to release it.
    _was_active: bool = False
    _never_started: bool = False  # By an earlier launcher, as far as the mailbox knows.
    _said: str = ""

    def run(self) -> str:
        """Returns how the job ended: finished, stopped or deleted. A failure is raised."""
        resource = self.place.look()
        if resource is None:
            if self._mailed() == "finished":
                return "finished"
            self._request()
        else:
            require(
                resource.node == self.node,
                f"{self.place.name} is running another job. Use that job's command, add --stop, "
                "or choose another --name.",
            )
            tell(f"Attached to {self.place.name}.")
            self._was_active = resource.state in ("ACTIVE", *_ENDED)
            self._never_started = self._mailed() == "requested"
        losses = 0
        while True:
            outcome = self._watch()
            self.idle = True
            losses = losses + 1 if outcome == "lost" else 0
            log = self._log() if outcome == "failed" or losses == _ATTEMPTS else ""
            release(self.place, self.node)
            self.idle = False
            if log:
                raise OSError(f"The job failed. The end of its log:\n{log}")
            if outcome not in ("interrupted", "lost"):
                return outcome
            tell("The job was interrupted. It will resume from its last checkpoint.")
            self._request()

    def _request(self) -> None:
        gcloud.run(gcloud.upload(f"{self.mailbox}/outcome"), "requested\n")  # Voids an older one.
        self.idle = True
        gcloud.run(self.create)
        tell(
            f"Requested {self.place.name}. Stay attached until the job has started: a slice that "
            "arrives while nobody is attached stays idle, and costs money."
        )

    def _watch(self) -> str:
        """Follows one slice until its job is over or its VMs are gone."""
        failures = 0
        for _ in pauses():
            try:
                if outcome := self._look_once():
                    return outcome
                failures, self._never_started = 0, False
            except GcloudError as error:
                failures += 1
                if failures == _ATTEMPTS and (self.idle or self._never_started):
                    self.idle = True
                    raise
                self._say(f"{error}\nTrying again.")  # A started job needs no supervisor.
        raise AssertionError

    def _look_once(self) -> str:
        resource = self.place.look()
        if self._is_over(resource):
            return self._why_over(resource)
        assert resource is not None
        if resource.state != "ACTIVE":
            self.idle = True
            self._say(f"{self.place.name}: {resource.state}")
            return ""
        self._was_active = True
        state, progress = workers(self.place, self.node)
        self.idle = state == "new"
        if state == "new":
            self._say(f"{self.place.name}: ACTIVE, shipping the code")
            gcloud.run(self.place.ship(self.node, self.archive))
            gcloud.run(self.place.start(self.node))
            self.idle = False
            tell("Started. The job now goes on without this command, which attaches again.")
        elif state == "running":
            self._say(f"{self.place.name}: running. {progress}")
        elif state == "failed" and self._is_over(self.place.look()):
            return ""  # It failed because its slice was being taken.
        else:
            return state
        return ""

    def _is_over(self, resource: Resource | None) -> bool:
        return resource is None or resource.node != self.node or resource.state in _ENDED

    def _why_over(self, resource: Resource | None) -> str:
        ours = resource if resource and resource.node == self.node else None
        if ours and ours.state == "FAILED" and not self._was_active:
            self.idle = True
            raise UserError(f"Cloud TPU refused the request: {ours.failure}")
        if ours and ours.state == "FAILED":  # Often a lack of capacity, which passes.
            tell(f"{self.place.name}: FAILED. {ours.failure}")
            time.sleep(2 * LONGEST_PAUSE)
        mailed = self._mailed()
        preempted = ours and not ours.by_user and ours.state != "DELETING"
        if preempted and mailed not in ("finished", "stopped"):
            return "interrupted"
        return mailed if mailed in _OUTCOMES else "deleted"

    def _mailed(self) -> str:
        return gcloud.read(f"{self.mailbox}/outcome").strip()

    def _log(self) -> str:
        for command in (
            self.place.ask(self.node, "logs"),
            gcloud.download(f"{self.mailbox}/*.log"),
        ):
            try:
                return "\n".join(gcloud.run(command).splitlines()[-80:])
            except GcloudError:
                continue
        return "It could not be fetched."

    def _say(self, message: str) -> None:
        if message != self._said:
            tell(message)
        self._said = message
