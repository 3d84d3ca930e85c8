"""When two runs are the same run: for resuming, for pooling as seeds, and for loading.

A run is its settings, its data, its first weights, the sequences that it draws and the operations
that its model and step trace to. Its record holds a digest of each but the settings.
"""

import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from emergent_icl.errors import UserError, require, tell

Record = Mapping[str, Any]
# The parts that are programs. The others are draws.
MODEL, STEP, SCORING = _PROGRAMS = "model", "training step", "scoring"


def part_name(part: str, start: int) -> str:
    return f"{part} after step {start}" if start else part


def difference(first: Record, second: Record) -> str:
    """Says what parts two runs of equal settings: `data`, `first weights`, `code` or nothing."""
    if first["data"]["fingerprint"] != second["data"]["fingerprint"]:
        return "data"
    if first.get("origin", {}).get("digest") != second.get("origin", {}).get("digest"):
        return "first weights"
    return "code" if any(_changed(first["computation"], second["computation"]).values()) else ""


def require_same_data(record: Record, facts: Record, config: ConfigDict, holder: object) -> None:
    there, here = record["data"]["fingerprint"], facts["fingerprint"]
    require(
        there == here,
        f"The data of {facts['source']}, data.path={config.data.path!r} is not what {holder} was "
        f"trained on: its fingerprint is {here[:12]}, not {there[:12]}. Point to the original "
        "data, or train in another --workdir.",
    )


def require_same_code(record: Record, computation: Record, holder: object, reached: int) -> None:
    """Refuses a run whose code now computes something else, up to the step that it `reached`."""
    for part, certain in _changed(record["computation"], computation).items():
        start = re.search(r" after step (\d+)$", part)
        if start and int(start[1]) >= reached:
            continue
        if certain:
            raise UserError(
                f"{holder} holds a run whose code computed something else: its {part} changed, "
                "though its settings did not. Undo the edit, or train in another --workdir."
            )
        tell(f"The libraries have changed since {holder} began, so its {part} is unchecked.")


def _changed(first: Record, second: Record) -> dict[str, bool]:
    """Returns the parts whose digests differ, and for each whether the code must be the cause.

    Programs also change with the release of any library, and draws with NumPy's random streams.
    """
    found = {}
    for part, digest in first["digests"].items():
        if second["digests"].get(part, digest) != digest:
            bases = ["under"] if part.startswith(_PROGRAMS) else ["streams", "draws"]
            found[part] = all(first.get(basis) == second.get(basis) for basis in bases)
    return found
