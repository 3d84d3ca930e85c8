"""Starts stub jobs on the fake cloud, and acts on them."""

import concurrent.futures
import contextlib
from unittest import mock

from emergent_icl.launch import command, slices, supervisor
from emergent_icl.launch.gcloud import Place
from emergent_icl.launch.job import Job
from emergent_icl.storage import files
from tests import helpers
from tests.launch.fake_cloud import WORKERS, wait_until

PLACE = Place("job", "z", "p")
WORKDIR = "gs://bucket/it's $(touch pwned), a run"


def request(stall_seconds=3600, seed=0, together=True, max_seconds=0):
    workdir = files.as_path(WORKDIR)
    configs = {workdir: helpers.tiny({"seed": seed})}
    job = Job("train", workdir, ["train"], {}, configs, spread=together)
    tpu = slices.named("v5litepod-4", spot=True, max_seconds=max_seconds)
    return command.Start(PLACE, job, tpu, stall_seconds)


def close_the_laptop(cloud, start=None):
    """Makes the request and leaves at once. Then the slice arrives."""
    with (
        mock.patch.object(supervisor, "watch", side_effect=KeyboardInterrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        (start or request()).run()
    assert cloud.state in ("WAITING_FOR_RESOURCES", "PROVISIONING")
    cloud.settle()


def attached(condition, action, run=None):
    """Launches, and acts from another thread once `condition` holds."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        acting = pool.submit(lambda: (wait_until(condition), action()))
        try:
            return (run or request().run)()
        finally:
            acting.result()


def mailbox():
    return PLACE.find_resource().mailbox


def lines(cloud, name):
    path = cloud.root / name
    return sorted(path.read_text().split()) if path.exists() else []


def started(cloud, times=1):
    return lambda: len(lines(cloud, "starts")) >= times * WORKERS


def end_job(cloud, *statuses):
    for worker, status in enumerate(statuses):
        (cloud.root / f"exit.w-{worker}").write_text(str(status))


def released(cloud):
    """Waits until a worker has deleted the slice, and returns what --logs then shows."""
    wait_until(lambda: cloud.deletions)
    assert cloud.deletions == ["worker"]
    cloud.settle()
    return command.Show(PLACE, logs=True, job=request().job).run()
