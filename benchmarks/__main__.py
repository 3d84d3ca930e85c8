"""Times the product beside the baseline: python -m benchmarks [--only=step,evaluation]."""

import importlib.util
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from absl import app, flags

import emergent_icl
from benchmarks import commands, paths, timing, workloads
from emergent_icl.tasks.draws import BLOCK_STEPS

_PAPER_GFLOP = 19.7  # One step's matrix products and convolutions, forwards and backwards.
_MATRIX_SIDES = (1_024, 4_096)  # The machine's rate is the better of these square products.
_PATHS = ("sizes", "analysis", "length", "sweep")
_NEED_TENSORFLOW = (*_PATHS, "sampling", "waiting", "memory", "start")
_MEASURES = ("step", "evaluation", *_NEED_TENSORFLOW, "scaling")
_ONLY = flags.DEFINE_list("only", list(_MEASURES), "the measures to take")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "turns for each side", lower_bound=1)
_AGAINST = flags.DEFINE_string("against", "", "the Python of another install, to time beside this")
_CASES = flags.DEFINE_list("cases", list(paths.CASES), "those of --only=sizes")
_RECIPE = flags.DEFINE_enum("recipe", "small", ["small", "quick"], "that of --only=sweep")
_KEEP = flags.DEFINE_string("workdir", "", "a new absolute path, to keep the runs of --only=sweep")
_DATA = flags.DEFINE_string("data_path", "", "Omniglot's zips; by default it comes from TFDS")


def step() -> None:
    paper = emergent_icl.get_config("paper")
    sides: dict[str, timing.Side] = {f"{n}": (workloads.matrix_products, n) for n in _MATRIX_SIDES}
    sides["baseline"] = (workloads.baseline_steps, paper)
    sides["product"] = (workloads.product_steps, paper)
    if not _machine().startswith("cpu"):
        narrow = emergent_icl.get_config("paper", {"model.dtype": "bfloat16"})
        sides["product, bfloat16"] = (workloads.product_steps, narrow)
    times = timing.alternate(sides, _ROUNDS.value)
    rate = max(2e-9 * side**3 / times.pop(f"{side}").median for side in _MATRIX_SIDES)
    floor = _PAPER_GFLOP / rate
    print(f"Training step, paper. Float32 rate {rate:,.0f} GFLOP/s, floor {1e3 * floor:.3g} ms.")
    for name, taken in times.items():
        share = f"{taken.median / floor:.1f}x the floor, {floor / taken.median:.1%} of the rate"
        print(f"{_line(name, taken, times['baseline'])}, {1 / taken.median:.3g} steps/s, {share}")


def evaluation() -> None:
    config = emergent_icl.get_config("paper", {"evaluators": ("icl",), "eval_sequences": 10_000})
    sides = {
        "baseline": (workloads.baseline_evaluated_sequences, config),
        "product": (workloads.product_evaluations, config),
    }
    times = timing.alternate(sides, _ROUNDS.value)
    one = times["baseline"]
    times["baseline"] = timing.Timing._make([*(1e4 * each for each in one[:3]), one.gigabytes])
    print("10,000 icl sequences, paper. The baseline's time is scaled up from a few hundred.")
    for name, taken in times.items():
        print(_line(name, taken, times["baseline"]))


def sampling() -> None:
    quick = emergent_icl.get_config("quick")
    larger = emergent_icl.get_config("quick", {"data.num_classes": 128_000})
    sides = {
        "baseline": (workloads.baseline_steps, quick),
        "product": (workloads.product_steps, quick),
        "baseline sampler": (workloads.baseline_sampled_sequences, quick),
        "tf.data": (workloads.product_blocks, quick),
        "tf.data, 10x classes": (workloads.product_blocks, larger),
    }
    times = timing.alternate(sides, _ROUNDS.value)
    print("Training step, quick.")
    for name in ("baseline", "product"):
        print(_line(name, times[name], times["baseline"]))
    consumed = quick.batch_size / times["product"].median
    print(f"Sequences sampled per second. Quick consumes {consumed:,.0f}.")
    for name in list(sides)[2:]:
        rate = (BLOCK_STEPS * quick.batch_size if "tf" in name else 1) / times[name].median
        print(f"  {name:22}{rate:,.0f}, {rate / consumed:.1f}x what quick consumes")


def waiting() -> None:
    script = (
        "import sys, emergent_icl as e; "
        "config = e.get_config('quick', {'data.path': sys.argv[2], 'evaluators': ()}); "
        "run = e.Experiment(config, sys.argv[1], progress=False); "
        "run.run(); print(run.input_seconds / (run.input_seconds + run.step_seconds))"
    )
    with tempfile.TemporaryDirectory() as workdir:
        share = float(_python(script, workdir, _DATA.value))
    print(f"Waiting for input, over a whole run of quick: {share:.2%}")


def memory() -> None:
    full = {"data.augment": True, "data.num_classes": 12_800, "data.holdout_classes": 184}
    seconds, peak = commands.loading({**full, "data.path": _DATA.value})
    print(f"Loading 12,984 classes of 20 full-size images: {seconds:.1f} s, peak {peak:.2f} GB")


def start() -> None:
    first, second, helps = [], [], []
    for _ in range(min(3, _ROUNDS.value)):
        with tempfile.TemporaryDirectory() as cache:
            first.append(commands.start_up(_quick(), cache))
            second.append(commands.start_up(_quick(), cache))
            helps.append(commands.run([*commands.PRODUCT, "--help"], cache)[0])
    cold, warm, helped = map(statistics.median, (first, second, helps))
    print(f"Start-up of quick: first {cold:.1f} s, second {warm:.1f} s, {warm / cold:.2f} of it")
    print(f"--help: {helped:.2f} s")


def sizes() -> None:
    print("A training step, through Experiment.")
    for name in _CASES.value:
        found = paths.steps(_pythons(), *paths.CASES[name], rounds=_ROUNDS.value)
        print(_compared(name, [1e3 * seconds for seconds in found], "ms"), flush=True)


def analysis() -> None:
    print("Whole processes with warm caches, on a run of 10 checkpoints.")
    for name, seconds in paths.analysis(_pythons(), _DATA.value).items():
        print(_compared(name, seconds, "s"))


def length() -> None:
    print("A run that evaluates at every step, and saves at every 100th.")
    for count in (100, 1_000, 10_000):
        found = [paths.late_evaluation(python, count) for python in _pythons()]
        print(_compared(f"evaluation {count:,}", [1e3 * seconds for seconds, _ in found], "ms"))
        print(_compared("  its checkpoint", [size / 1e3 for _, size in found], "kB"), flush=True)


def sweep() -> None:
    whole, stepping, cores = paths.sweep(_RECIPE.value, _DATA.value, _KEEP.value)
    print(f"The burstiness sweep of {_RECIPE.value}: {whole:.0f} s, its steps {stepping:.0f} s.")
    print(f"  {whole * cores / stepping:.2f} times the steps' time divided between {cores} cores")


def _pythons() -> list[str]:
    return [sys.executable, _AGAINST.value] if _AGAINST.value else [sys.executable]


def _compared(name: str, values: Sequence[float], unit: str) -> str:
    ours, *others = values
    against = "".join(f", against {other:,.1f}: {other / ours:.2f}x" for other in others)
    return f"  {name:26}{ours:,.1f} {unit}{against}"


def scaling() -> None:
    print("Loading a zip of 28x28 pictures.")
    for classes in (1_623, 16_230):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "pictures.zip")
            commands.write_pictures(path, classes)
            changes = {"data.source": "folder", "data.path": str(path), "data.image_size": 28}
            seconds, peak = commands.loading(changes)
        print(f"  {20 * classes:9,} images: {seconds:.1f} s, peak {peak:.2f} GB")


def _quick() -> list[str]:
    return ["--config=quick", f"--config.data.path={_DATA.value}"]


def _line(name: str, taken: timing.Timing, base: timing.Timing) -> str:
    median, low, high = (f"{1e3 * seconds:,.1f}" for seconds in taken[:3])
    speed = f"{base.median / taken.median:.1f}x the baseline"
    return f"  {name:22}{median} ms ({low} to {high}), {speed}, host {taken.gigabytes:.2f} GB"


def _machine() -> str:
    # In another process, so that this one never holds an accelerator.
    return _python(
        "import jax; print(jax.default_backend() + ':', jax.device_count(), 'x', "
        "jax.devices()[0].device_kind + ', JAX', jax.__version__)"
    )


def _python(script: str, *arguments: str) -> str:
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main(_: Sequence[str]) -> None:
    if unknown := set(_ONLY.value) - set(_MEASURES):
        raise app.UsageError(f"No measure {', '.join(unknown)}; choose from {_MEASURES}.")
    print(f"{_machine()}, {os.cpu_count()} cores")
    for name in _ONLY.value:
        if name in _NEED_TENSORFLOW and not importlib.util.find_spec("tensorflow"):
            print(f"{name}: skipped, since it needs TensorFlow.")
        else:
            globals()[name]()
        sys.stdout.flush()


if __name__ == "__main__":
    app.run(main)
