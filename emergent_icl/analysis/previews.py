"""A config's sequences, before any training: as a picture, or as arrays."""

import io

import numpy as np
from ml_collections import ConfigDict

from emergent_icl import plots, settings, tasks
from emergent_icl.errors import require
from emergent_icl.runs import directory
from emergent_icl.storage import files
from emergent_icl.tasks import draws
from emergent_icl.tasks.shown import MOST_DRAWN
from emergent_icl.training import configs


def save(config: ConfigDict, name: str, count: int, output: files.PathLike) -> None:
    """Writes the first sequences that a run would draw.

    Args:
      config: The run's settings.
      name: `train`, or the name of an evaluator.
      count: How many sequences.
      output: A .png or .pdf file for a picture, or an .npz file for the arrays.
    """
    path = files.as_path(output)
    kind = path.suffix.lower().lstrip(".")
    require(kind in ("png", "pdf", "npz"), f"--output={output} must end in .png, .pdf or .npz.")
    require(
        kind == "npz" or count <= MOST_DRAWN,
        f"--count={count} is too many to draw. Use at most {MOST_DRAWN}, or an .npz --output.",
    )
    directory.require_not_initial(path)
    configs.check(settings.resolved(config))
    configs.require_read([config])
    task = tasks.of(settings.resolved(config))
    if kind == "npz":
        batch = draws.first(task, name, count)
        arrays = {key: array for key, array in vars(batch).items() if array is not None}
        del arrays["keys"]  # The random keys are of no use outside the model.
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        files.write(path, buffer.getvalue())
    else:
        files.write(path, plots.render(draws.shown(task, name, count).plot(), kind))
