"""Trains, resumes, loads and reports with an installed wheel. A deprecated call of ours fails."""

import importlib.metadata
import importlib.resources
import pathlib
import shutil
import sys
import warnings

for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
    warnings.filterwarnings("error", category=category, module="emergent_icl")

import emergent_icl  # noqa: E402
from emergent_icl import cli  # noqa: E402

SHORT = "--config.steps=4 --config.eval_every=2 --config.eval_sequences=8"
PAIRS = f"--config=quick {SHORT} --config.data.source=glyphs --config.evaluators=icl,iwl"


def run(line):
    assert cli.run(line.split()) == 0, line


assert pathlib.Path(emergent_icl.__file__).is_relative_to(sys.prefix)
assert importlib.metadata.version("emergent-icl") == emergent_icl.__version__
assert (importlib.resources.files("emergent_icl.launch") / "startup.sh").is_file()

resnet = f"train {PAIRS} --config.model.encoder=resnet --config.model.layers=1 --workdir=resnet"
run(resnet)
run(f"train --config=markov {SHORT} --workdir=markov")
sweep = f"sweep {PAIRS} --grid=optimizer.weight_decay=1,2 --seeds=1"
run(f"{sweep} --parallel=1 --stack=2 --workdir=sweep")
run("report --workdir=sweep")
run("export --workdir=resnet --output=resnet.npz")

# This run was recorded under the oldest JAX.
shutil.copytree(pathlib.Path(__file__).parents[1] / "fixtures/format4", "recorded")
run("train --config=recorded/config.json --config.steps=6 --workdir=recorded")
assert not any("_until_" in key for key in emergent_icl.table("recorded"))
try:
    emergent_icl.load("markov").logits([0, 1], hooks={"tokens": lambda x: x.at[:, 2].set(0)})
except emergent_icl.UserError as error:
    assert "out of range" in str(error)
else:
    raise AssertionError("An index out of range was accepted.")

assert emergent_icl.load("recorded").steps[-1] == 6
for name in ("resnet.npz", "markov"):
    loaded = emergent_icl.load(name)
    recorded, scored = emergent_icl.table(name).iloc[-1], loaded.evaluate()
    losses = [key for key in scored if key.endswith("/loss")]
    assert losses and all(abs(scored[key] - recorded[key]) < 1e-3 for key in losses), name
assert "weight_decay" in pathlib.Path("sweep/report/index.html").read_text(encoding="utf-8")
assert emergent_icl.pretrained("paper").step > 0
print(
    f"The wheel works on Python {sys.version.split()[0]}, JAX {importlib.metadata.version('jax')}."
)
