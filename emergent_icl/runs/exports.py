"""Exports: one step's weights in one file, with the run's config, record and metrics."""

import dataclasses

from ml_collections import ConfigDict

from emergent_icl.errors import UserError
from emergent_icl.runs import directory, migrations, npz
from emergent_icl.runs.npz import Arrays
from emergent_icl.runs.rows import Row
from emergent_icl.storage import files

_DESCRIPTION = "run.json"
# Exports are made to be shared, and a command line or a commit can be private.
_PRIVATE_KEYS = ("starts",)


@dataclasses.dataclass(frozen=True)
class Export:
    """The content of an exported file. Of `arrays`, only the weights are written."""

    step: int
    arrays: Arrays
    config: ConfigDict
    record: directory.Record
    metrics: list[Row]
    sources: dict[str, str] = dataclasses.field(default_factory=dict)


def write(path: files.Path, export: Export, compress: bool = True) -> None:
    """Writes an export whole or not at all, without the optimiser or the record's private keys."""
    description = {key: value for key, value in export.record.items() if key not in _PRIVATE_KEYS}
    description["step"] = export.step
    description["config"] = export.config.to_dict()
    description["metrics"] = export.metrics
    description["sources"] = export.sources
    weights = {name: array for name, array in export.arrays.items() if name.startswith("weights/")}
    files.write(path, npz.pack(weights, description, _DESCRIPTION, compress))


def read(path: files.Path) -> Export:
    """Reads an export of any format, and brings it up to date.

    Raises:
      UserError: The file is damaged, or is not an export.
    """
    try:
        arrays, description = npz.unpack(path.read_bytes(), _DESCRIPTION)
    except npz.InvalidError:
        raise UserError(
            f"{path} is not a whole file of weights from `export`.{_advice(path)}"
        ) from None
    record = directory.checked(description, path, description.get("config"))
    step = record.pop("step")
    config = record.pop("config")
    metrics = record.pop("metrics")
    sources = record.pop("sources", {})
    arrays = migrations.state(arrays, step, metrics)
    return Export(step, arrays, migrations.config(record, config), record, metrics, sources)


def _advice(path: files.Path) -> str:
    """Says what to do with a file that is easily mistaken for an export."""
    if path.parent.name == "checkpoints":
        return f" To open a checkpoint, give its run, {path.parent.parent}, and the step."
    if path.suffix != ".npz":
        return " If it is an archive of a run, unpack it and give the run's folder."
    return ""
