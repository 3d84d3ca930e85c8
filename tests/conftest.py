import importlib.metadata
import os

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")  # Tests of several devices start processes.
# The models here are tiny, so compiling them well would take far longer than running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if importlib.metadata.version("jax").startswith("0.10."):
    quickly = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", quickly)

import emergent_icl
from emergent_icl import settings, tasks
from emergent_icl.data import kinds, sources
from emergent_icl.models import network, positions
from emergent_icl.training import sweeps
from tests import helpers


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """One cache for the whole test run, shared by its workers, and never the user's."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["EMERGENT_ICL_CACHE"] = str(root / "cache")
    from emergent_icl.storage import cache

    cache.cache_compilation()


@pytest.fixture(autouse=True)
def _own_mappings():
    """Takes back whatever a test, or a file that it ran, has declared or added."""
    mappings = [
        *(
            settings.SETTINGS,
            kinds.KINDS,
            sources.SOURCES,
            network.CORES,
            network.ENCODERS,
            positions.POSITIONS,
        ),
        *(emergent_icl.HOOKS, emergent_icl.LOSSES, emergent_icl.METRICS, emergent_icl.CALLBACKS),
        *(emergent_icl.OPTIMIZERS, emergent_icl.SCHEDULES, emergent_icl.INTERVENTIONS),
        *(tasks.TASKS, sweeps.SWEEPS, positions.POSITIONS),
    ]
    before = [dict(mapping) for mapping in mappings]
    yield
    for mapping, entries in zip(mappings, before):
        mapping.clear()
        mapping.update(entries)


def _outside_data(variable, what):
    if not os.environ.get(variable):
        message = f"set {variable} to {what}"
        if os.environ.get("EMERGENT_ICL_REQUIRE_DATA"):
            pytest.fail(message)
        pytest.skip(message)
    return os.environ[variable]


@pytest.fixture(scope="session")
def omniglot_zips():
    return _outside_data("EMERGENT_ICL_OMNIGLOT", "a folder with Omniglot's two zips")


@pytest.fixture(scope="session")
def omniglot_tfds():
    return _outside_data("EMERGENT_ICL_TFDS", "a TFDS data directory with Omniglot prepared")


@pytest.fixture(scope="session")
def reference_file():
    return _outside_data("EMERGENT_ICL_REFERENCE", "the path of forward_backward.npz")


@pytest.fixture(scope="session")
def wikitext():
    return _outside_data("EMERGENT_ICL_WIKITEXT", "a folder with WikiText-2's valid and test .txt")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished run of `helpers.tiny()`. Tests that change it must copy it."""
    workdir = tmp_path_factory.mktemp("tiny") / "run"
    helpers.train(helpers.tiny(), workdir)
    return workdir
