"""Watches a slice, which needs no watching: it starts its own job and releases itself.

An attached launcher adds what a slice cannot do: it reports, and it releases a slice that is
preempted, silent or not allowed to delete itself.
"""

import shlex
import time
from collections.abc import Iterator

from emergent_icl import files
from emergent_icl.errors import tell
from emergent_icl.launch import gcloud
from emergent_icl.launch.gcloud import Place, Resource
from emergent_icl.launch.mailbox import Mailbox, Report

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # Seconds between looks.
BOOT_SECONDS = 900  # How long an active slice may take to say anything.
_ATTEMPTS = 5
_GONE = ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")


def pauses() -> Iterator[None]:
    """Yields at once, and then after longer and longer waits."""
    pause = FIRST_PAUSE
    while True:
        yield
        time.sleep(pause)
        pause = min(1.3 * pause, LONGEST_PAUSE)


def mailbox_of(resource: Resource) -> Mailbox:
    return Mailbox(files.as_path(resource.mailbox))


def summary(place: Place, state: str, report: Report) -> str:
    text = f"{place.name}: {state}, {report.state}. {report.latest}".strip()
    if not report.may_delete and state == "ACTIVE":
        text += (
            "\nThe workers MAY NOT DELETE their slice. Grant their service account roles/tpu.admin"
            ", or stay attached, or use --stop after the job: it costs money until then."
        )
    return text


def watch(place: Place, resource: Resource, stall_seconds: float) -> str:
    """Follows one slice to its end: a mailbox's outcome, or else silent, refused or deleted."""
    mailbox, said, seen, moved = mailbox_of(resource), "", None, time.monotonic()
    for _ in pauses():
        try:
            now, report = place.look(), mailbox.report()
            if now is None or now.mailbox != resource.mailbox or now.state in _GONE:
                return _why_gone(resource, now, report)
            text = summary(place, now.state, report)
        except OSError as error:  # A slice needs no launcher, so a lost connection ends nothing.
            text = f"{error}\nTrying again."
        else:
            if report.ended:
                return report.state
            if now.state != "ACTIVE" or report != seen:
                seen, moved = report, time.monotonic()
            limit = BOOT_SECONDS + (0 if report.state == "requested" else stall_seconds)
            if time.monotonic() - moved > limit:
                return "silent"
        if text != said:
            tell(said := text)
    raise AssertionError


def _why_gone(resource: Resource, now: Resource | None, report: Report) -> str:
    if report.state == "finished" or report.stop_ordered:
        return report.state
    if now and now.node == resource.node:
        if now.mailbox != resource.mailbox:  # Another launcher has requested it again.
            return "interrupted"
        if now.state == "FAILED" and report.state == "requested":
            tell(f"Cloud TPU refused the request: {now.failure}")
            return "refused"
        if not now.by_user and now.state != "DELETING":  # Whatever failed, the machine caused it.
            return "interrupted"
    return "deleted" if report.state in ("requested", "installing", "running") else report.state


def release(place: Place, resource: Resource) -> None:
    """Deletes the queued resource if it is still this one, and waits until it has gone."""
    failures, told = 0, False
    for _ in pauses():
        try:
            now = place.look()
            if now is None or now.mailbox != resource.mailbox:
                return tell(f"Released {place.name}.")
            if now.state not in ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING"):
                gcloud.run(place.delete())
            elif not told:
                tell(f"Waiting to release {place.name}, which is {now.state}.")
                told = True
        except OSError as error:
            failures += 1
            if failures == _ATTEMPTS:
                raise OSError(
                    f"{error}\nThe slice {place.name} MAY STILL BE RUNNING, and costs money until "
                    f"it is deleted:\n  {shlex.join(place.delete())}"
                ) from None
