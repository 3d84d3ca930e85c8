"""Times the product on a Linux CPU, and prints tables: python -m benchmarks [--only=paths]."""

import json
import os
from collections.abc import Sequence

from absl import app, flags

from benchmarks import paths, steps
from benchmarks.cases import CASES

_ALL_CORES = len(os.sched_getaffinity(0))

_ONLY = flags.DEFINE_enum("only", "steps", ["steps", "paths", "loading"], "the table to make")
_CASES = flags.DEFINE_list("cases", list(CASES), "its rows")
_CHANGES = flags.DEFINE_string("changes", "{}", "to each case's settings, as JSON")
_AGAINST = flags.DEFINE_string("against", "", "another checkout, to time beside this one")
_CORES = flags.DEFINE_list("cores", [], "numbers of cores. By default 1, and for steps also all")
_PEER = flags.DEFINE_string("peer", "", "steps: a Python that has torch")
_TUNING = flags.DEFINE_string("tuning", "{}", 'steps: of the peer, such as {"onednn": false}')
_BASELINE = flags.DEFINE_bool("baseline", False, "steps: stock Haiku is the peer of `paper`")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "steps: turns for each side", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 200, "paths: of each run", lower_bound=1)
_FACTORS = flags.DEFINE_list("factors", ["0.1", "1", "10"], "paths: of the sequences' length")


def main(_: Sequence[str]) -> None:
    if unknown := set(_CASES.value) - set(CASES):
        raise app.UsageError(f"No case {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    if not all(text.isdecimal() and 1 <= int(text) <= _ALL_CORES for text in _CORES.value):
        raise app.UsageError(f"--cores takes numbers from 1 to this machine's {_ALL_CORES}.")
    core_counts = sorted({int(text) for text in _CORES.value})
    cases = {}
    for name in _CASES.value:
        case = CASES[name]
        changes = case.changes | json.loads(_CHANGES.value)
        cases[name] = case._replace(changes=changes, tuning=case.tuning | json.loads(_TUNING.value))

    if _ONLY.value == "steps":
        core_counts = core_counts or sorted({1, _ALL_CORES})
        steps.table(cases, _AGAINST.value, _PEER.value, _BASELINE.value, core_counts, _ROUNDS.value)
        return
    for count in core_counts or [1]:
        if _ONLY.value == "paths":
            factors = [float(factor) for factor in _FACTORS.value]
            paths.table(cases, _AGAINST.value, count, _STEPS.value, factors)
        else:
            paths.loading(count)


if __name__ == "__main__":
    app.run(main)
