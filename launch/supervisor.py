"""Follows a slice while `launch` is attached, and releases it if its workers cannot."""

import shlex
import time
from collections.abc import Iterator

from emergent_icl.errors import log
from emergent_icl.launch import bundle, gcloud
from emergent_icl.launch.gcloud import Place, Resource
from emergent_icl.launch.mailbox import Report
from emergent_icl.storage import files

# Seconds between two polls of the slice.
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 30.0
SILENCE_SECONDS = 900  # How overdue the workers of an active slice may be.
HELD_STATES = ("ACTIVE", "MAINTENANCE")  # Those of a slice that is granted, and paid for.
_GONE_STATES = ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
_DELETE_ATTEMPTS = 5


def polls() -> Iterator[None]:
    """Yields at once, and then after longer and longer waits, for ever."""
    pause = FIRST_PAUSE
    while True:
        yield
        time.sleep(pause)
        pause = min(1.3 * pause, LONGEST_PAUSE)


def summary(place: Place, current: Resource | None, report: Report) -> str:
    """Describes the state of a slice and of its job, and anything that the user must do."""
    slice_state = current.state if current else "no slice"
    lines = [f"{place.name}: {slice_state}, {report.state}. {report.latest}"]
    if current and report.live and report.state == "failed":
        lines.append("Other workers are still running.")
    if slice_state in ("SUSPENDED", "FAILED"):
        lines.append("The request holds its quota until the job's command or --stop deletes it.")
    elif current and not report.may_delete:
        lines.append(
            "The workers MAY NOT DELETE their slice. Grant them roles/tpu.admin, or stay attached, "
            "or use --stop after the job: it costs money until then."
        )
    return "\n".join(lines).strip()


def watch(place: Place, resource: Resource, seconds: float) -> tuple[str, float]:
    """Follows one slice to its end, and prints each change of state.

    Args:
      place: Where the job runs.
      resource: The slice to follow.
      seconds: How long it may be held, from when it is granted.

    Returns:
      The outcome, and how many of the seconds are left. An outcome is a `Report.state`, or one of
      "silent", "unhealthy", "refused" and "deleted".
    """
    mailbox = resource.mailbox
    last_text = ""
    last_report = None
    granted_at = time.monotonic()
    changed_at = granted_at
    for _ in polls():
        try:
            current = place.find_resource()
            report = mailbox.report()
            now = time.monotonic()
            is_queued = current and current.state not in (*HELD_STATES, *_GONE_STATES)
            if is_queued:  # Neither clock runs while the request waits.
                granted_at = now
                changed_at = now
            elif report != last_report:
                last_report = report
                changed_at = now
            quiet_seconds = now - changed_at
            seconds_left = seconds - (now - granted_at)
            if current is None or current.mailbox != mailbox or current.state in _GONE_STATES:
                return _why_gone(resource, current, report), seconds_left
            if report.ended:
                return report.state, seconds_left
            if seconds_left <= 0:
                return "expired", seconds_left
            if current.state == "MAINTENANCE" and quiet_seconds > bundle.GRACE_SECONDS:
                return "unhealthy", seconds_left
            # Live workers should end a stalled job themselves, so they get time to do that.
            if quiet_seconds > SILENCE_SECONDS + (mailbox.stall_seconds() if report.live else 0):
                return "silent", seconds_left
            text = summary(place, current, report)
        except OSError as error:  # The job goes on without us, so outlast a lost connection.
            text = f"{error}\nTrying again."
        if text != last_text:
            log(text)
            last_text = text
    raise AssertionError("polls() never ends.")


def _why_gone(resource: Resource, current: Resource | None, report: Report) -> str:
    """Returns the outcome of a slice that has gone. `current` is what now has its name."""
    if report.state in ("finished", "expired") or report.stop_ordered:
        return report.state
    if current and current.node == resource.node:
        if current.mailbox != resource.mailbox:  # Another launcher has requested it again.
            return "interrupted"
        if current.state == "FAILED" and report.state == "requested":
            log(f"Cloud TPU refused the request: {current.failure}")
            return "refused"
        if not current.by_user and current.state != "DELETING":
            return "interrupted"  # Google took it back, which also explains any worker's failure.
    if report.state == "interrupted" and not resource.mailbox.released_by_workers():
        return "deleted"  # Deleting a slice by hand also interrupts its workers.
    return "deleted" if report.state in ("requested", "installing", "running") else report.state


def release(place: Place, resource: Resource) -> None:
    """Deletes the queued resource if it is still this one, and waits until it has gone."""
    failures = 0
    log(f"Releasing {place.name}.")
    for _ in polls():
        try:
            current = place.find_resource()
            if current is None or current.mailbox != resource.mailbox:
                break
            if current.state not in ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING"):
                gcloud.run(place.delete())
        except OSError as error:
            failures += 1
            if failures == _DELETE_ATTEMPTS:
                raise OSError(
                    f"{error}\nThe slice {place.name} MAY STILL BE RUNNING, and costs money until "
                    f"it is deleted:\n  {shlex.join(place.delete())}"
                ) from None
    files.remove(resource.mailbox.bundle)
