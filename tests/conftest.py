import gc
import importlib.metadata
import os

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")  # Tests of several devices start processes.
# The models here are tiny, so compiling them well would take far longer than running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
if importlib.metadata.version("jax").startswith("0.10."):
    quickly = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", quickly)

import jax

import emergent_icl
from emergent_icl import settings, tasks
from emergent_icl.data import kinds, sources
from emergent_icl.models import network, positions, resnet
from emergent_icl.training import sweeps
from tests import helpers, unchecked

gc.set_threshold(100_000)  # Tracing makes many short-lived objects.

MAPPINGS = [
    *(settings.SETTINGS, kinds.KINDS, sources.SOURCES, tasks.TASKS, sweeps.SWEEPS),
    *(network.CORES, network.ENCODERS, positions.POSITIONS),
    *(emergent_icl.HOOKS, emergent_icl.LOSSES, emergent_icl.METRICS, emergent_icl.CALLBACKS),
    *(emergent_icl.OPTIMIZERS, emergent_icl.SCHEDULES, emergent_icl.INTERVENTIONS),
]
# These modules, and any test marked `checked`, run the checks that tests/unchecked.py skips.
CHECKED = ("test_behaviour", "test_shortcuts", "test_identity", "test_plugins")
# `make test-quick` runs these: the models, the tasks, the data and the settings.
QUICK = (
    *("tests/settings/", "tests/tasks/test_measures", "tests/tasks/test_indices"),
    *("tests/models/test_cpu", "tests/models/test_pieces", "tests/test_imports"),
    *("tests/data/test_samplers", "tests/data/test_sources", "tests/data/test_presentation"),
    *("tests/data/test_arrays", "tests/data/test_folders", "tests/data/test_texts"),
    *("tests/tokens/test_markov", "tests/tokens/test_recall", "tests/tokens/test_text"),
    *("tests/tokens/test_cores", "tests/analysis/test_verdicts", "tests/analysis/test_plot"),
    *("tests/training/test_checkpoints", "tests/training/test_experiment.py::test_a_run_dir"),
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(QUICK):
            item.add_marker("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    unchecked.skipping = not (item.path.stem in CHECKED or item.get_closest_marker("checked"))


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """One cache for the whole test run, shared by its workers, and never the user's."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["EMERGENT_ICL_CACHE"] = str(root / "cache")
    from emergent_icl.storage import cache

    cache.cache_compilation()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _own_mappings():
    """Takes back whatever a test, or a file that it ran, has declared or added."""
    before = [dict(mapping) for mapping in MAPPINGS]
    yield
    for mapping, entries in zip(MAPPINGS, before):
        mapping.clear()
        mapping.update(entries)


@pytest.fixture
def short_resnet(monkeypatch, tmp_path_factory):
    """Leaves the ResNet one of its four groups. Returns a flag that does so in another process."""
    monkeypatch.setattr(resnet, "_CHANNELS", ())
    plugin = tmp_path_factory.mktemp("plugin") / "short_resnet.py"
    plugin.write_text("from emergent_icl.models import resnet\nresnet._CHANNELS = ()\n")
    return f"--plugin={plugin}"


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unchecked, "skipping", False)
        helpers.train(helpers.tiny(), workdir)
    return workdir
