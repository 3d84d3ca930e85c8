"""Rows of metrics, and the JSON Lines files that hold them."""

import json
from collections.abc import Mapping
from typing import Any

from emergent_icl.storage import files

Row = dict[str, float]  # One evaluation: its "step", and each metric by name.


def to_line(row: Mapping[str, Any]) -> str:
    """Returns a row as one line of a file."""
    return json.dumps(row) + "\n"


def read(path: files.Path) -> tuple[list[Row], bool]:
    """Returns the rows that can be read from a file, and whether no line was damaged.

    An unreadable last line without a newline is not damage, since it may still be being written.
    A missing file has no rows.
    """
    *complete, last = _lines(path)
    parsed = [_parse(line) for line in complete if line.strip()]
    undamaged = all(parsed)
    parsed.append(_parse(last))
    return [row for row in parsed if row], undamaged


def read_last(path: files.Path) -> Row | None:
    """Returns the last row that `read` would, without parsing the earlier ones."""
    for line in reversed(_lines(path)):
        if row := _parse(line):
            return row
    return None


def retired_apart(record: Mapping[str, Any], written: list[Row]) -> list[Row]:
    """Renames the values that were measured under a definition which has since changed.

    >>> record = {"retired": [{"until": 4, "keys": ["icl/loss"]}]}
    >>> retired_apart(record, [{"step": 4, "icl/loss": 1.0}, {"step": 6, "icl/loss": 2.0}])
    [{'step': 4, 'icl_until_4/loss': 1.0}, {'step': 6, 'icl/loss': 2.0}]
    """
    for entry in record.get("retired", ()):
        names = {key: key.replace("/", f"_until_{entry['until']}/", 1) for key in entry["keys"]}
        written = [
            {names.get(key, key): value for key, value in row.items()}
            if row["step"] <= entry["until"]
            else row
            for row in written
        ]
    return written


def main_metrics(row: Row) -> list[str]:
    """Returns the names of the few metrics that sum up a row.

    They are the training loss, and the `icl` and `iwl` accuracies or else the first measure.

    >>> main_metrics({"step": 5, "train/loss": 2.0, "icl/loss": 1.0, "icl/accuracy": 0.5})
    ['train/loss', 'icl/accuracy']
    """
    loss = ["train/loss"] if "train/loss" in row else []
    accuracies = [name for name in ("icl/accuracy", "iwl/accuracy") if name in row]
    measures = [name for name in row if name not in ("step", "train/loss")]
    return loss + (accuracies or measures[:1])


def _lines(path: files.Path) -> list[bytes]:
    try:
        return path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return [b""]


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None
