"""Compiles the product's training program for H100s that need not exist, and counts its work."""

import dataclasses
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import topologies

from emergent_icl.tasks import draws
from emergent_icl.tasks.forward import Model
from emergent_icl.training import stacks
from emergent_icl.training.devices import Devices, Stores
from emergent_icl.training.evaluation import Scorer
from emergent_icl.training.programs import Programs
from emergent_icl.training.step import Call, Constants, Shortcuts, Trainer
from emergent_icl.training.traces import Trace

T = TypeVar("T")

# An H100 SXM, as XLA describes a GPU.
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
USABLE_BYTES = 0.75 * 84_978_434_048  # JAX takes three quarters of a GPU's memory.

# Assumptions, which no run on a GPU has checked.
SECONDS_PER_OPERATION = 3e-6
SECONDS_PER_WRITTEN_BYTE = 3 / 3e12  # Two bytes are read for each one written, at 3 TB/s.

_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_COMPUTATION = re.compile(r"(?ms)^(ENTRY )?%([\w.-]+) [^\n]*\{$(.*?)^\}")
_INSTRUCTION = re.compile(r"(?m)^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)$")


class Operation(NamedTuple):
    kind: str
    written_bytes: float


class Counts(NamedTuple):
    """Of one step, on one GPU. `compile_seconds` are CPU seconds of this machine."""

    operations: int
    collectives: int
    written_bytes: float
    memory_bytes: int
    compile_seconds: float

    @property
    def launch_seconds(self) -> float:
        return self.operations * SECONDS_PER_OPERATION

    @property
    def traffic_seconds(self) -> float:
        return self.written_bytes * SECONDS_PER_WRITTEN_BYTE


@dataclasses.dataclass(frozen=True)
class _Described(Devices):
    """Devices that exist only as a description, so nothing can be put on them."""

    def replicate(self, tree: T) -> T:
        return tree


def gpus(count: int) -> Devices:
    """Returns so many H100s of one host."""
    machine = topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology=f"1x1x{count}"
    )
    return _Described(tuple(machine.devices))


def programs_of(model: Model, devices: Devices) -> Programs:
    """Returns what a run of a shipped config gets on an accelerator."""
    trainer = Trainer(model, Shortcuts(shares=True), devices.peers)
    return Programs(trainer, devices, Scorer(model, devices, Stores(), {}))


def count_alone(programs: Programs) -> Counts:
    """Compiles the program of one run."""
    began = time.process_time()
    state, constants, block, restart_loss = _arguments(programs)
    constants = constants._replace(store=programs.model.store)
    share = programs.devices.split(block, axis=1)
    shapes = _shapes((state, (constants, Call(np.int32(1), restart_loss)), share))
    return _count(programs._advance.lower(*shapes), began)  # type: ignore[attr-defined]


def count_stack(programs: Sequence[Programs], traces: Sequence[Trace]) -> Counts:
    """Compiles the program of a stack, given each run's programs and trace."""
    if len(programs) == 1:
        return count_alone(programs[0])
    began = time.process_time()
    state, constants, block, restart_loss = _shapes(_arguments(programs[0]), len(programs))
    arguments = (state, constants, block, Call(np.int32(1), restart_loss))
    # The stack's function holds the data. Tracing it makes that an argument again.
    traced = jax.make_jaxpr(stacks._advance_together(programs, traces))(*arguments)

    def advance(held: list[jax.Array], leaves: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, held, *leaves)

    on_gpu = jax.sharding.SingleDeviceSharding(programs[0].devices.local[0])
    shapes = _shapes((traced.consts, jax.tree.leaves(arguments)))
    return _count(jax.jit(advance, in_shardings=on_gpu).lower(*shapes), began)


def operations_of_a_step(program: str) -> list[Operation]:
    """Lists what one turn of a compiled program's main loop launches, from the program's text."""
    computations = {entry or name: body for entry, name, body in _COMPUTATION.findall(program)}

    def launched(computation: str, turns: int) -> Iterator[Operation]:
        for name, result, kind, details in _INSTRUCTION.findall(computations[computation]):
            if kind == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', details)
                count = int(known[1]) if known else 1
                yield from count * list(launched(_called(details, "body"), count))
            elif kind == "call":
                yield from launched(_called(details, "to_apply"), turns)
            elif kind not in _FREE and not kind.endswith("-done"):
                size: float = _bytes(result)
                if re.search("dynamic.update.slice", name):  # Each turn writes one slice in place.
                    size /= turns
                yield Operation(kind.removesuffix("-start"), size)

    entry = _INSTRUCTION.findall(computations["ENTRY "])
    loops = [details for _, _, kind, details in entry if kind == "while"]
    return max((list(launched(_called(loop, "body"), 1)) for loop in loops), key=len)


def _arguments(programs: Programs) -> tuple:
    """Returns examples of a run's state, constants, block of batches and `restart_loss`."""
    model = programs.model
    state = jax.eval_shape(programs.trainer.start, model.layout.shapes)
    constants = Constants(None, np.int32(0), jax.numpy.zeros(draws.BLOCK_STEPS))
    return state, constants, draws.training_block(model.task, 0), np.False_


def _shapes(tree: T, *leading: int) -> T:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), tree)


def _count(lowered: jax.stages.Lowered, began: float) -> Counts:
    compiled = lowered.compile()
    operations = operations_of_a_step(compiled.as_text() or "")
    memory = compiled.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Counts(
        operations=len(operations),
        collectives=sum(operation.kind in _COLLECTIVES for operation in operations),
        written_bytes=sum(operation.written_bytes for operation in operations),
        memory_bytes=held + memory.temp_size_in_bytes,
        compile_seconds=time.process_time() - began,
    )


def _called(details: str, role: str) -> str:
    return re.findall(rf"{role}=%([\w.-]+)", details)[0]


def _bytes(result: str) -> int:
    """Reads a type such as `(f32[2,3]{1,0}, pred[4]{0})`."""
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )
