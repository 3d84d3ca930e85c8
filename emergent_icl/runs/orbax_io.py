"""Reads the checkpoints of formats 1 to 3, which are folders that Orbax wrote.

Orbax stores its arrays with TensorStore, which reads them here. Orbax's own reader would start a
JAX backend, and so take the accelerator from a job that is training.
"""

import hashlib
import json
import os

import tensorstore

from emergent_icl.runs.npz import Arrays, Description, InvalidError
from emergent_icl.storage import files


def read(folder: files.Path, step: int) -> tuple[Arrays, Description]:
    """Returns a checkpoint's arrays, and a description with its `step` and `metrics`.

    Args:
      folder: The checkpoint, such as `checkpoints/2000`.
      step: The step that it should hold.

    Raises:
      OSError: A file could not be read.
      InvalidError: The files were read, and are not what was saved.
    """
    # Reading every file first keeps a failure of the disk or network apart from damage.
    contents = {}
    for path in files.walk(folder):
        name = os.fspath(path)[len(os.fspath(folder)) + 1 :]
        contents[name.replace(os.sep, "/")] = path.read_bytes()
    try:
        arrays = _arrays(contents)
        metadata = json.loads(contents["_CHECKPOINT_METADATA"])["custom_metadata"]
        metrics = json.loads(metadata["metrics"])
        saved_digest = metadata["digest"]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InvalidError(type(error).__name__) from error
    digest = hashlib.sha256(json.dumps([step, metrics], sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(name.encode() + array.tobytes())
    if digest.hexdigest() != saved_digest:
        raise InvalidError("its digest differs")
    return arrays, {"step": step, "metrics": metrics}


def _arrays(contents: dict[str, bytes]) -> Arrays:
    """Decodes the arrays, given the content of each file by its path in the checkpoint."""
    context = tensorstore.Context()
    memory = tensorstore.KvStore.open("memory://", context=context).result()
    for name, content in contents.items():
        memory.write(os.fsencode(name), content).result()
    arrays = {}
    for leaf in json.loads(contents["_METADATA"])["tree_metadata"].values():
        name = leaf["key_metadata"][0]["key"]
        store = {"driver": "ocdbt", "base": "memory://", "path": name}
        opened = tensorstore.open({"driver": "zarr", "kvstore": store}, context=context).result()
        arrays[name] = opened.read().result()
    return arrays
