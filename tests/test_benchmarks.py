"""The benchmarks' own arithmetic, and that they still fit the product. Nothing here is timed."""

import io
import itertools

import numpy as np
import pytest

import emergent_icl
from benchmarks import accelerator, cases, device, h100, host, turns
from emergent_icl.tasks.draws import BLOCK_STEPS
from emergent_icl.training import sweeps
from emergent_icl.training.devices import Devices
from emergent_icl.training.setup import Resources
from emergent_icl.training.sweeping import planning
from emergent_icl.training.traces import Trace

_PROGRAM = """
%fused (p: f32[2]) -> f32[2] {
  ROOT %negated = f32[2]{0} negate(%p)
}
%scan (p: f32[2]) -> f32[2] {
  %product = bf16[4]{0} custom-call(%p)
  ROOT %loop_dynamic_update_slice_fusion = f32[3,2]{1,0} fusion(%p), calls=%fused
}
%step (p: f32[2]) -> f32[2] {
  %p = f32[2]{0} parameter(0)
  %sum = (f32[2,3]{1,0}, pred[4]{0}) all-reduce-start(%p)
  %summed = f32[2,3]{1,0} all-reduce-done(%sum)
  ROOT %inner = f32[2]{0} while(%p), body=%scan, backend_config={"known_trip_count":{"n":"3"}}
}
ENTRY %main (p: f32[2]) -> f32[2] {
  %copied = f32[2]{0} copy(%p)
  ROOT %steps = f32[2]{0} while(%copied), condition=%more, body=%step
}
"""


def test_a_step_counts_each_turn_of_its_loops_and_nothing_outside_it():
    expected = [("all-reduce", 28), *3 * [("custom-call", 8), ("fusion", 8)]]
    assert h100.operations_of_a_step(_PROGRAM) == expected


def test_a_stack_is_split_by_its_traces_and_formed_again_when_half_have_finished():
    sweep = sweeps.grid({"steps": [10, 20, 30, 40]})
    runs = planning.plan("lengths", sweep, emergent_icl.get_config("quick"), 1).members
    traces = {run.point_folder: Trace(None, [], name) for run, name in zip(runs, "aaab")}
    found = [(len(stack), steps) for stack, steps in accelerator.programs_run(runs, traces)]
    assert found == [(3, 20), (1, 10), (1, 40)]


def test_a_part_inside_another_counts_once():
    meter = host.Meter(clock=iter([0, 1, 4, 10]).__next__)
    with meter.timing("outer"), meter.timing("inner"):
        pass
    assert meter.seconds == {"outer": 7, "inner": 3}


def test_the_functions_that_the_host_benchmark_replaces_exist():
    replaced = [(host.programs, "advance"), (host.stacks, "advance")]
    for owner, name in itertools.chain(replaced, *host._PARTS.values()):
        assert callable(getattr(owner, name))


def test_the_hosts_runs_are_the_sweeps():
    runs = host.sweep_runs("small", 4, {})
    assert [(run.data.p_bursty, run.seed) for run in runs] == [
        (0.9, 0),
        (0.9, 1),
        (0.9, 2),
        (0.1, 0),
    ]
    assert {(run.steps, run.eval_sequences, len(run.evaluators)) for run in runs} == {
        (24_000, 32, 5)
    }


@pytest.mark.parametrize("case", cases.CASES.values(), ids=list(cases.CASES))
def test_a_turn_is_one_compiled_call(case):
    assert BLOCK_STEPS % case.turn == 0
    assert cases.flops(emergent_icl.get_config(case.config, case.changes)) > 0


def test_turns_wait_for_input(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n"))
    monkeypatch.setattr(turns, "clock", itertools.count().__next__)
    changes = {"evaluators": (), "eval_every": 2, "eval_per_decade": 0}
    with pytest.raises(EOFError):
        turns.main("linear_attention", changes)
    parameters, *seconds = capsys.readouterr().out.split()
    assert int(parameters) > 0
    assert seconds == ["1", "1"]


def test_the_device_check_passes_a_stack_and_tells_seeds_apart():
    recipe = device.Recipe("linear_attention", device._ONLY_TRAINING)
    resources = Resources(Devices.each()[0])
    alone = recipe.losses([1], resources, 3)[0]
    stacked = recipe.losses([0, 1], resources, 3)
    assert np.shape(stacked) == (2, 3)
    assert device.difference(stacked[1], alone) < device.TOLERANCE
    assert device.difference(stacked[0], alone) > device.TOLERANCE
