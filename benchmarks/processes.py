"""What the measures share: processes on a few cores, data that needs no download, and tables."""

import functools
import os
import pathlib
from typing import Any

import numpy as np

import emergent_icl
from benchmarks import turns
from emergent_icl.data import sources
from emergent_icl.storage import cache

HERE = pathlib.Path(__file__).parent.parent


def on(cores: int, checkout: pathlib.Path = HERE) -> dict[str, Any]:
    """Returns the arguments of `Popen` that run a checkout's code on so many cores.

    Nothing else is set, so the code uses those cores as it would a user's.
    """
    env = {
        **os.environ,
        "PYTHONPATH": str(checkout.absolute()),
        "TORCHINDUCTOR_CACHE_DIR": str(cache.directory() / "peer"),
    }
    chosen = sorted(os.sched_getaffinity(0))[-cores:]
    return {"env": env, "preexec_fn": functools.partial(os.sched_setaffinity, 0, chosen)}


def invented_data(name: str, folder: str) -> dict[str, Any]:
    """Returns the settings that give a config data of the usual size, with nothing to download.

    Pictures are random. A text has as many words as WikiText-2's validation set, with Zipfian
    frequencies, and is written into `folder`.
    """
    config = emergent_icl.get_config(name)
    if config.task == "pairs" and config.data.source == "omniglot":
        sources.SOURCES["ink"] = turns.ink
        return {"data.source": "ink"}
    if config.task != "text":
        return {}
    odds = 1 / np.arange(1, 10_001)
    ranks = np.random.default_rng(0).choice(len(odds), 240_000, p=odds / odds.sum())
    path = pathlib.Path(folder, "words.txt")
    path.write_text(" ".join(map(str, ranks)).translate(str.maketrans("0123456789", "abcdefghij")))
    return {"data.path": str(path)}


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def beside(other: float | None, ours: float) -> str:
    return "" if other is None else f"{other:,.1f} ({other / ours:.1f}×)"
