"""Times `evaluate --step=all --save` against the evaluations alone, in CPU seconds.

    python -m benchmarks.measuring --checkpoints=100 --sequences=1000

One checkpoint of `small` is copied under many steps, and each is scored on `icl`.
"""

import argparse
import dataclasses
import tempfile
import time

import emergent_icl
from emergent_icl.analysis import rescoring
from emergent_icl.runs import checkpoints
from emergent_icl.runs.directory import RunDir
from emergent_icl.tasks import draws
from emergent_icl.training import scoring

_REPEATS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=100)
    parser.add_argument("--sequences", type=int, default=1000)
    flags = parser.parse_args()
    changes = {"steps": 1, "evaluators": ("icl",), "eval_sequences": flags.sequences}
    with tempfile.TemporaryDirectory() as workdir:
        config = emergent_icl.get_config("small", changes)
        experiment = emergent_icl.Experiment(config, workdir, progress=False)
        experiment.run()
        folder = RunDir.at(workdir).checkpoints
        first = checkpoints.load(folder, 1)
        for step in range(2, flags.checkpoints + 1):
            checkpoints.save(folder, dataclasses.replace(first, step=step))

        # Training's own scorer, compiled, with the weights already on the device.
        setup = experiment.setup
        exams = draws.exams(setup.model.task, flags.sequences)
        started = time.process_time()
        for _ in range(_REPEATS):
            scoring.summarize(setup.stage(1).scorer.start(experiment.state.weights, 1, exams)())
        alone = (time.process_time() - started) / _REPEATS * flags.checkpoints

        started = time.process_time()
        rescoring.score(workdir, ["icl"], 1, save=True)
        start_up = time.process_time() - started
        started = time.process_time()
        rescoring.score(workdir, ["icl"], "all", save=True)
        whole = time.process_time() - started
    print(f"The evaluations alone: {alone:.1f} s. Scoring and saving one: {start_up:.1f} s.")
    print(f"Scoring and saving all {flags.checkpoints}: {whole:.1f} s.")


if __name__ == "__main__":
    main()
