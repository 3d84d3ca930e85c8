"""No run or result is lost, a long run stays linear, and absurd sizes are refused."""

import json
import os
import shutil
import sys

import pytest

import emergent_icl
from emergent_icl.errors import UserError
from emergent_icl.runs import checkpoints
from emergent_icl.runs.directory import RunDir
from emergent_icl.storage import files
from tests import helpers
from tests.helpers import tiny, train


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


def test_any_path_is_a_work_directory(tiny_run, tmp_path):
    workdir = tmp_path / "a[1]\\b *?" / os.fsdecode(b"run[2] {x} %41 #\xff'")
    train(tiny({"steps": 4, "keep_checkpoints": 1}), workdir)
    train(tiny({"keep_checkpoints": 1}), workdir)
    helpers.assert_same_run(workdir, tiny_run)
    assert emergent_icl.load(workdir).steps == [6]


def test_a_save_that_cannot_be_read_back_neither_counts_nor_prunes(copy, monkeypatch):
    write = files.write

    def lossy(path, content):
        write(path, content[:-1] if path.name.startswith("8.npz") else content)

    monkeypatch.setattr(files, "write", lossy)
    with pytest.raises(OSError, match="Could not save"):
        train(tiny({"steps": 8, "keep_checkpoints": 1}), copy)
    assert sorted(os.listdir(copy / "checkpoints")) == ["2.npz", "4.npz", "6.npz"]
    assert RunDir.at(copy).state(8) == "started"


def test_finished_results_outlive_their_checkpoints(tiny_run, copy):
    shutil.rmtree(copy / "checkpoints")
    assert RunDir.at(copy).state(6) == "finished"
    assert train(tiny(), copy).metrics == helpers.metrics(tiny_run)
    with pytest.raises(UserError, match="its checkpoints are gone"):
        train(tiny({"steps": 8}), copy)
    assert helpers.metrics(copy) == helpers.metrics(tiny_run)
    assert not (copy / "checkpoints").exists()


def test_training_again_over_a_lost_checkpoint_is_announced_and_keeps_the_rows(copy, capsys):
    (copy / "checkpoints/6.npz").unlink()
    before = (copy / "metrics.jsonl").read_text()
    train(tiny({"steps": 8}), copy)
    assert "trains again from there" in capsys.readouterr().err
    assert (copy / "metrics.until-6.jsonl").read_text() == before


def test_load_moves_on_when_its_checkpoint_is_pruned_under_it(copy, monkeypatch):
    shutil.move(copy / "checkpoints/6.npz", copy / "later")
    read = checkpoints._read

    def overtaken(path, step):
        if step == 4:
            shutil.move(copy / "later", copy / "checkpoints/6.npz")
            checkpoints.prune(files.as_path(copy / "checkpoints"), 1)
        return read(path, step)

    monkeypatch.setattr(checkpoints, "_read", overtaken)
    run = emergent_icl.load(copy)
    assert (run.step, run.steps) == (6, [6])
    with pytest.raises(UserError, match="no checkpoint at step 2"):
        run.at(2)


def test_what_a_step_writes_does_not_grow_with_the_run(tmp_path, monkeypatch):
    written, write = [], files.write
    monkeypatch.setattr(files, "write", lambda p, text: (written.append(p.name), write(p, text)))
    train(tiny({"steps": 60, "eval_every": 1, "checkpoint_every": 20}), tmp_path)
    assert written.count("metrics.jsonl") == 1 and len(helpers.metrics(tmp_path)) == 60
    held = checkpoints.load(files.as_path(tmp_path / "checkpoints"), 60).metrics
    assert [row["step"] for row in held] == list(range(40, 61))


def test_a_line_damaged_in_the_middle_is_rebuilt(tiny_run, copy):
    first, _, last = (copy / "metrics.jsonl").read_text().splitlines()
    (copy / "metrics.jsonl").write_text(f"{first}\n\0\0\0\n{last}\n")
    train(tiny(), copy)
    helpers.assert_same_run(copy, tiny_run)


ABSURD = {
    "train --config.data.context_length=1000000": "between 1 and 1,024",
    "train --config.eval_sequences=1000000000": "between 1 and 1,000,000",
    "train --config.model.width=65536": "between 1 and 8,192",
    "train --config.optimizer.warmup_steps=99999999999": "between 0 and 2,147,483,647",
    "train --config.model.width=8192 --config.model.layers=8": "Training needs",
    "train --config.batch_size=65536 --config.data.context_length=1024": "Training needs",
    "train --config.eval_sequences=1000000 --config.data.context_length=1024": "Lower data.context",
    "train --config.data.num_classes=10000000 --config.data.image_size=4096": "Lower data.image",
    "train --config.data.num_classes=3200 --config.data.labels_per_class=10000": "Training needs",
    "train --config.data.burst_pattern=99999999999": "add up to at most",
    "sample --count=1000000000 --output=a.npz": "from 1 to 1,000,000",
    "sweep --seeds=100000000 --grid=data.p_bursty=0,1": "between 1 and 50,000",
    "sweep --parallel=100000 --grid=data.p_bursty=0,1": "between 0 and 1,024",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_absurd_sizes_are_refused_under_a_cap_on_memory(tmp_path):
    commands = [[*words[:1], *helpers.flags(), *words[1:]] for words in map(str.split, ABSURD)]
    commands = [words + ([] if words[0] == "sample" else ["--workdir=run"]) for words in commands]
    script = (
        "import json, resource, sys; resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2); "
        "from emergent_icl import cli; print([cli.run(c) for c in json.loads(sys.argv[1])])"
    )
    process = helpers.spawn(
        json.dumps(commands), command=[sys.executable, "-c", script], cwd=tmp_path
    )
    output, errors = helpers.finish(process)
    lines = [line for line in errors.splitlines() if line.startswith("error: ")]
    assert json.loads(output) == [2] * len(ABSURD) and not os.listdir(tmp_path)
    assert [line for line, words in zip(lines, ABSURD.values()) if words not in line] == []
