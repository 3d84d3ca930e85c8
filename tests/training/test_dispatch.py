import threading
from unittest import mock

import pytest

from emergent_icl.storage import files
from emergent_icl.training import sweeps
from emergent_icl.training.hosts import Hosts
from emergent_icl.training.sweeping import planning
from emergent_icl.training.sweeping.dispatch import Dispatch
from tests import helpers


def test_a_fault_in_one_run_lets_the_others_save_before_it_is_raised(tmp_path):
    began, asked, saved = threading.Event(), threading.Event(), []

    def fail(*_):
        assert began.wait(60)
        raise ZeroDivisionError

    def train(jobs, patient, report):
        began.set()
        saved.append(asked.wait(60))
        report(jobs[0].path, "stopped")

    plan = planning.plan("s", sweeps.grid({"data.p_bursty": [0.0, 0.5]}), helpers.tiny(), 2)
    dispatch = Dispatch(files.as_path(tmp_path), [[run] for run in plan.members], Hosts(), False)
    with pytest.raises(ZeroDivisionError):
        dispatch.run([mock.Mock(train=fail), mock.Mock(train=train, stop=asked.set)])
    assert saved == [True]
