"""Checkpoint files of both kinds, exports and the TensorBoard log, on invented arrays and rows."""

import io
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import emergent_icl
from emergent_icl.errors import UserError
from emergent_icl.runs import checkpoints, npz
from emergent_icl.runs.checkpoints import Checkpoint, DamagedError
from emergent_icl.runs.events import EventLog
from emergent_icl.storage import files
from tests import helpers
from tests.cloud.fixtures import bucket, storage  # noqa: F401

OLD_RUN = helpers.ROOT / "tests/fixtures/format3"
ARRAYS = {"weights/params/a/b": np.arange(6, dtype=np.float32), "count": np.array(3, np.int32)}
ROWS = [{"step": 2, "train/loss": 0.5}]


@pytest.fixture(params=["local", "bucket"])
def folder(request, tmp_path):
    root = request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path
    return files.as_path(root) / "a [1]*"


def names(folder):
    return [path.name for path in files.children(folder)]


@pytest.mark.parametrize("dtype", [bool, "f8", "u4", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_every_dtype_and_shape_comes_back(tmp_path, dtype):
    arrays = {str(shape): np.ones(shape, dtype) for shape in [(), (0,), (2, 3)]}
    arrays["transposed"] = np.arange(6).reshape(2, 3).astype(dtype).T
    checkpoints.save(files.as_path(tmp_path), Checkpoint(2, arrays, ROWS))
    loaded = checkpoints.load(files.as_path(tmp_path), 2)
    assert loaded.metrics == ROWS and loaded.arrays.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded.arrays[name], array, strict=True)
    assert set(np.load(tmp_path / "2.npz")) == {*arrays, "checkpoint.json"}


def test_no_changed_byte_gives_other_arrays_or_another_error():
    content = npz.pack(ARRAYS, {"step": 2}, "about")
    for index in range(len(content)):
        for bits in (1, 12, 128):
            changed = bytearray(content)
            changed[index] ^= bits
            try:
                unpacked = npz.unpack(bytes(changed), "about")
            except npz.InvalidError:
                continue
            np.testing.assert_equal(unpacked, (ARRAYS, {"step": 2}))


def test_a_checkpoint_under_another_steps_name_is_damaged(folder):
    checkpoints.save(folder, Checkpoint(2, ARRAYS, ROWS))
    files.copy_tree(folder / "2.npz", folder / "4.npz")
    with pytest.raises(DamagedError, match="holds step 2"):
        checkpoints.load(folder, 4)
    assert checkpoints.load_latest(folder).step == 2
    checkpoints.set_aside(folder, after=2)
    assert checkpoints.saved_steps(folder) == [2] and names(folder)[1].startswith("4.damaged-")


def test_both_kinds_load_and_are_pruned_in_one_run(folder):
    files.copy_tree(files.as_path(OLD_RUN / "checkpoints"), folder)
    old = checkpoints.load_latest(folder)
    checkpoints.save(folder, Checkpoint(10, old.arrays, ROWS))
    assert checkpoints.saved_steps(folder) == [2, 4, 10]
    np.testing.assert_equal(checkpoints.load_latest(folder).arrays, old.arrays)
    checkpoints.prune(folder, keep=2)
    assert names(folder) == ["10.npz", "4"]
    checkpoints.prune(folder, keep=1)
    assert names(folder) == ["10.npz"]


def test_a_damaged_older_checkpoint_falls_back_quietly(folder, capfd):
    files.copy_tree(files.as_path(OLD_RUN / "checkpoints"), folder)
    for path in files.walk(folder / "4/ocdbt.process_0/d"):
        files.write(path, path.read_bytes()[:10])
    assert checkpoints.load_latest(folder).step == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "4 is damaged" in line


@pytest.mark.parametrize("failure", [PermissionError, MemoryError, RuntimeError])
@pytest.mark.parametrize("step", [4, 6])
def test_another_failure_is_not_damage(tmp_path, monkeypatch, failure, step):
    folder = files.as_path(shutil.copytree(OLD_RUN / "checkpoints", tmp_path / "checkpoints"))
    checkpoints.save(folder, Checkpoint(6, ARRAYS, ROWS))

    def fail(_):
        raise failure

    monkeypatch.setattr(type(folder), "read_bytes", fail)
    with pytest.raises(failure):
        checkpoints.load(folder, step)


def test_loading_and_exporting_start_no_backend(tiny_run, tmp_path):
    script = (
        "import sys; from emergent_icl import cli; "
        "print([cli.run(['export', '--workdir', run, '--output=a.npz']) for run in sys.argv[1:]])"
    )
    process = helpers.spawn(
        tiny_run,
        OLD_RUN,
        command=[sys.executable, "-c", script],
        env={"JAX_PLATFORMS": "absent"},
        cwd=tmp_path,
    )
    assert helpers.finish(process)[0].endswith("[0, 0]\n")


def test_files_that_are_not_exports_get_advice(tiny_run, tmp_path):
    archive = shutil.make_archive(tmp_path / "run", "zip", tiny_run)
    with pytest.raises(UserError, match="unpack it"):
        emergent_icl.load(archive)
    with pytest.raises(UserError, match="give its run"):
        emergent_icl.load(tiny_run / "checkpoints/6.npz")
    buffer = io.BytesIO()
    np.savez(buffer, **{"run.json": np.frombuffer(b"[1]", np.uint8)})
    (tmp_path / "other.npz").write_bytes(buffer.getvalue())
    with pytest.raises(UserError, match="not a whole file of weights"):
        emergent_icl.load(tmp_path / "other.npz")


def test_the_event_log_is_one_file_through_rewinds(folder, tmp_path):
    def logged():
        (path,) = files.children(folder)
        (tmp_path / "tfevents").write_bytes(path.read_bytes())
        return EventAccumulator(str(tmp_path / "tfevents")).Reload().Scalars("train/loss")

    files.copy_tree(files.as_path(OLD_RUN / "tensorboard"), folder)  # A file for each evaluation.
    rows = [{"step": step, "train/loss": step / 8} for step in (2, 4, 6, 8)]
    log = EventLog(folder)
    log.rewind(rows[:2])
    log.append(rows[2])
    before = logged()
    assert [(event.step, event.value) for event in before] == [(2, 0.25), (4, 0.5), (6, 0.75)]

    name = names(folder)
    log = EventLog(folder)
    log.rewind(rows[:3])
    log.append(rows[3])
    assert names(folder) == name and len(logged()) == 4

    files.append(folder / name[0], b"\xff" * 30)  # A torn event.
    EventLog(folder).rewind(rows[:3])
    assert logged() == before
