"""Keeps a folder to one writer at a time.

A local folder has a file lock. A bucket has no locks, so its writer holds a lease: an object that
it rewrites every few seconds, and that others may take over once it has gone stale.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import filelock

from emergent_icl.errors import UserError, log
from emergent_icl.storage import files
from emergent_icl.storage.buckets import ABSENT, BucketPath, Stat

RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 60.0  # Anyone may take over a lease that has not been renewed for this long.
_LOCK = ".lock"


class Taken(UserError):
    """Another process or thread holds the folder."""

    def __init__(self, folder: files.Path) -> None:
        super().__init__(f"Another process is training in {folder}.")


class Claim:
    """The right to write to a folder."""

    def check(self) -> None:
        """Raises Taken if the folder has passed to another writer. Call it before each write.

        This does nothing for a local folder, whose lock lasts as long as its process.
        """


def claim(folder: files.Path, patient: bool) -> contextlib.AbstractContextManager[Claim]:
    """Holds a folder against other processes and threads, or raises Taken.

    Args:
      folder: A local or gs:// folder.
      patient: Whether to wait and see if another's lease expires. That of a killed writer lasts
        for up to EXPIRY_SECONDS.

    Returns:
      A context manager, which releases the folder on exit.

    Example:
      with claim(folder, patient=True) as held:
          held.check()
          files.write(folder / "notes.txt", "Mine.")
    """
    if isinstance(folder, BucketPath):
        return _leased(folder, patient)
    return _locked(folder)


@contextlib.contextmanager
def _locked(folder: files.Path) -> Iterator[Claim]:
    os.makedirs(folder, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise Taken(folder) from None
    with held:
        yield Claim()


class _Lease(Claim):
    """Each renewal names the generation that it replaces, so of two writers only one succeeds."""

    def __init__(self, folder: BucketPath, generation: int) -> None:
        self._folder = folder
        self._generation: int | None = generation  # None once the lease is lost or released.
        self._writer = os.urandom(8).hex()
        self._mutex = threading.Lock()
        self.renew()

    def renew(self) -> None:
        with self._mutex:
            began = time.time()  # Unlike the monotonic clock, it runs while a laptop sleeps.
            if self._generation is not None:
                lock = self._folder / _LOCK
                self._generation = lock.write_if(self._generation, b"", self._writer)
            if self._generation is None:
                raise Taken(self._folder)
            self._renewed = began

    def check(self) -> None:
        fresh = 0 <= time.time() - self._renewed < 2 * RENEW_SECONDS
        if self._generation is None or not fresh:
            self.renew()

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError, UserError):  # If the error lasts, `check` raises it.
                self.renew()

    def release(self) -> None:
        # If the lease cannot be deleted, it will expire.
        with self._mutex, contextlib.suppress(OSError, UserError):
            generation = self._generation
            self._generation = None
            if generation is not None:
                (self._folder / _LOCK).delete(generation)


@contextlib.contextmanager
def _leased(folder: BucketPath, patient: bool) -> Iterator[Claim]:
    lease = _Lease(folder, _free_generation(folder, patient))
    done = threading.Event()
    threading.Thread(target=lease.renew_until, args=(done,), daemon=True).start()
    try:
        yield lease
    finally:
        done.set()
        lease.release()


def _free_generation(folder: BucketPath, patient: bool) -> int:
    """Returns the generation of an expired lease, or ABSENT. Raises Taken if a lease is held."""
    lock = folder / _LOCK
    first = lock.stat_or_none()
    if first is None:
        return ABSENT
    if patient and first.age < EXPIRY_SECONDS:
        log(f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether the writer of {folder} is alive.")
    latest: Stat | None = first
    while latest and latest.age < EXPIRY_SECONDS:
        was_renewed = latest.generation != first.generation
        if was_renewed or not patient:
            raise Taken(folder)
        time.sleep(RENEW_SECONDS / 10)
        latest = lock.stat_or_none()
    return latest.generation if latest else ABSENT
