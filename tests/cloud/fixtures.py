import os

import fsspec.config
import pytest

from emergent_icl import files
from tests.cloud import emulator

_SERVERS = []


@pytest.fixture(scope="session")
def emulated_storage():
    """One server for the process, never unset: TensorStore reads its address only once."""
    if not _SERVERS:
        _SERVERS.append(emulator.Storage())
        os.environ.update(_SERVERS[0].environment())
        fsspec.config.set_conf_env(fsspec.config.conf)
    return _SERVERS[0]


@pytest.fixture
def storage(emulated_storage):
    emulated_storage.reset()
    return emulated_storage


@pytest.fixture
def bucket(storage):
    return files.as_path(f"gs://{emulator.BUCKET}")
