"""What a launcher adds while it stays, and what it refuses."""

import re
import shlex

import pytest

from emergent_icl import UserError
from emergent_icl.launch import bundle, command, gcloud, supervisor
from emergent_icl.storage import files, locks
from tests.launch import driving
from tests.launch.driving import (
    PLACE,
    WORKDIR,
    attached,
    close_the_laptop,
    end_job,
    lines,
    request,
    started,
)
from tests.launch.fake_cloud import ACCOUNT, wait_until


def test_a_preempted_job_gets_another_slice(cloud, storage, capsys):
    def preempt_then_finish():
        cloud.preempt()
        wait_until(started(cloud, 2))
        end_job(cloud, 0, 0)

    assert "Finished" in attached(started(cloud), preempt_then_finish)
    assert ["spot" in created for created in cloud.created] == [True, True]
    assert cloud.resource is None
    assert "WAITING_FOR_RESOURCES" in capsys.readouterr().err
    assert not [key for key in storage.objects if "bundle" in key]


def test_anyone_attaches_to_the_one_copy(cloud, monkeypatch, tmp_path):
    close_the_laptop(cloud)
    monkeypatch.setenv("HOME", str(tmp_path / "someone else"))
    with pytest.raises(UserError, match="running another job"):
        request(seed=1).run()
    assert "Finished" in attached(started(cloud), lambda: end_job(cloud, 0, 0))
    assert (len(cloud.created), lines(cloud, "starts")) == (1, ["w-0", "w-1"])


def test_a_job_that_was_preempted_unattended_resumes_on_attaching(cloud):
    close_the_laptop(cloud)
    cloud.preempt()
    end_job(cloud, 0, 0)
    assert "Finished" in request().run()
    assert (len(cloud.created), cloud.resource) == (2, None)


def test_a_failure_shows_the_log_and_the_launcher_releases_what_workers_cannot(cloud, capsys):
    cloud.workers_may_delete, cloud.role = False, None
    (cloud.root / "no_install.w-0").touch()
    with pytest.raises(OSError, match="(?s)The job failed.*No solution found"):
        request().run()
    assert (cloud.deletions, cloud.resource) == (["launcher"], None)
    assert "The workers will check at boot" in capsys.readouterr().err


def test_stop_saves_first_and_ends_an_attached_launcher(cloud):
    def running():
        return started(cloud)() and "step" in command.Show(PLACE, logs=False).run()

    with pytest.raises(OSError, match="was stopped"):
        attached(running, command.Stop(PLACE).run)
    assert (lines(cloud, "saves"), len(cloud.created), cloud.resource) == (["w-0", "w-1"], 1, None)


def test_stop_cancels_a_request_in_the_queue(cloud):
    cloud.queue = ["WAITING_FOR_RESOURCES"]
    close_the_laptop(cloud)
    assert command.Stop(PLACE).run() == "job: stopped"
    assert (cloud.resource, lines(cloud, "starts")) == (None, [])


def test_a_slice_that_someone_deletes_is_not_requested_again(cloud):
    with pytest.raises(OSError, match="deleted by someone else"):
        attached(started(cloud), lambda: gcloud.run(PLACE.delete()))
    assert len(cloud.created) == 1


def test_a_slice_that_never_runs_its_script_is_released(cloud, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.1)
    cloud.boots = False
    with pytest.raises(OSError, match="never ran their startup script"):
        request().run()
    assert cloud.resource is None


def test_frozen_workers_are_released_after_the_jobs_own_stall_time(cloud, monkeypatch):
    close_the_laptop(cloud)
    wait_until(lambda: driving.mailbox().report().live)
    cloud.power_off()
    stall = driving.mailbox().path / "stall_seconds"
    assert files.read_json(stall) == 3600
    files.write_json(stall, 1)
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.1)
    with pytest.raises(OSError, match="fell silent"):
        request().run()
    assert cloud.deletions == ["launcher"]


def test_a_refused_request_is_cleared_away(cloud, capsys):
    cloud.queue = ["ACCEPTED", "FAILED"]
    with pytest.raises(OSError, match="No slice was granted"):
        request().run()
    assert "Quota exceeded" in capsys.readouterr().err
    assert (len(cloud.created), cloud.resource) == (1, None)


def test_an_account_that_may_not_delete_is_refused_before_the_request(cloud):
    cloud.role = "roles/storage.admin"
    with pytest.raises(
        UserError, match=f"--member=serviceAccount:{ACCOUNT} --role=roles/tpu.admin"
    ):
        request().run()
    assert not cloud.created


def test_a_run_that_is_training_elsewhere_is_refused_before_the_request(cloud, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.05)
    with locks.claim(files.as_path(WORKDIR), patient=False), pytest.raises(locks.Taken):
        request().run()
    assert not cloud.created


def test_someone_elses_resource_is_never_deleted(cloud):
    name = "projects/p/locations/z/queuedResources/job"
    cloud.resource = {"name": name, "state": {"state": "SUSPENDED"}}
    for one in (request(), command.Stop(PLACE)):
        with pytest.raises(UserError, match="did not create it"):
            one.run()
    assert not cloud.deletions


def test_a_dry_run_lists_what_a_launch_runs(cloud, monkeypatch):
    ran, run = [], gcloud.run
    monkeypatch.setattr(
        gcloud, "run", lambda words, **more: ran.append(words) or run(words, **more)
    )
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 0.1)
    cloud.boots = False
    with pytest.raises(OSError):
        request().run()

    def shape(words):
        return tuple(word.partition("=")[0] for word in words)

    listed = [shlex.split(line, comments=True) for line in command.dry_run(request()).split("\n")]
    assert set(map(shape, ran)) == set(map(shape, filter(None, listed)))


def test_slices_are_not_requested_for_ever_while_nothing_progresses(cloud, monkeypatch):
    monkeypatch.setattr(command, "_MOST_IDLE_SLICES", 2)
    (cloud.root / "hang").touch()
    end_job(cloud, 143, 143)
    with pytest.raises(OSError, match="interrupted before any progress"):
        request().run()
    assert len(cloud.created) == 2


def test_a_slice_deleted_by_hand_is_not_requested_again(cloud):
    close_the_laptop(cloud)
    wait_until(started(cloud))
    mailbox = driving.mailbox()
    cloud.resource["state"] = {"state": "SUSPENDING", "stateInitiator": "USER"}
    for script in cloud.scripts.values():
        script.terminate()
    wait_until(lambda: mailbox.report().ended)
    cloud.take(["SUSPENDING", "SUSPENDING", "SUSPENDING", "DELETING", None], "USER")
    with pytest.raises(OSError, match="deleted by someone else"):
        request().run()
    assert len(cloud.created) == 1


def test_a_stop_between_two_slices_is_obeyed(cloud, monkeypatch):
    release = supervisor.release

    def stop_first(place, resource):
        monkeypatch.setattr(supervisor, "release", release)
        command.Stop(PLACE).run()

    monkeypatch.setattr(supervisor, "release", stop_first)
    with pytest.raises(OSError, match="The job was stopped"):
        attached(started(cloud), cloud.preempt)
    assert len(cloud.created) == 1


@pytest.mark.parametrize("warned", [False, True])
def test_a_slice_under_maintenance_is_replaced(cloud, monkeypatch, warned):
    monkeypatch.setattr(bundle, "GRACE_SECONDS", 300 if warned else 2)

    def maintain_then_finish():
        cloud.health = "UNHEALTHY_MAINTENANCE"  # The request stays active.
        cloud.shut_down() if warned else cloud.power_off()
        wait_until(started(cloud, 2))
        end_job(cloud, 0, 0)

    assert "Finished" in attached(started(cloud), maintain_then_finish)
    assert (len(cloud.created), cloud.deletions[0]) == (2, "launcher")
    assert len(lines(cloud, "saves")) == 2 * warned


def test_a_second_slice_gets_only_the_time_that_the_first_left(cloud):
    def preempt_then_finish():
        wait_until(lambda: driving.mailbox().report().progress > 10)
        cloud.preempt()
        wait_until(started(cloud, 2))
        end_job(cloud, 0, 0)

    assert "Finished" in attached(
        started(cloud), preempt_then_finish, request(max_seconds=3600).run
    )
    first, second = (int(re.search(r"max_seconds=(\d+)", str(made))[1]) for made in cloud.created)
    assert 3300 < second < first == 3600


def test_frozen_workers_are_released_when_the_time_is_up(cloud):
    cloud.boots = False
    with pytest.raises(OSError, match="used its --max_hours"):
        request(max_seconds=1).run()
    assert (len(cloud.created), cloud.resource) == (1, None)


def test_a_slice_whose_health_cannot_be_read_is_still_released(cloud):
    cloud.boots = False
    close_the_laptop(cloud)
    cloud.health = "unreadable"
    assert command.Stop(PLACE).run() == "job: stopped" and cloud.resource is None
