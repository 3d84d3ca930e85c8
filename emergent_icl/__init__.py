"""When does in-context learning emerge? An implementation of Chan et al. 2022."""

import importlib
import os
import pathlib
from typing import TYPE_CHECKING, Any

from emergent_icl.errors import DivergedError, UserError

if TYPE_CHECKING:
    from emergent_icl.analysis.measuring import measure
    from emergent_icl.analysis.mechanism import heat_map
    from emergent_icl.analysis.report.frames import table
    from emergent_icl.analysis.report.plotting import plot
    from emergent_icl.analysis.run import Run, load, pretrained
    from emergent_icl.settings import declare
    from emergent_icl.tasks.hooks import HOOKS
    from emergent_icl.tasks.objectives import LOSSES, METRICS
    from emergent_icl.tasks.pairs.samples import Samples
    from emergent_icl.training.configs import get_config
    from emergent_icl.training.experiment import CALLBACKS, Experiment
    from emergent_icl.training.optimizer import OPTIMIZERS, SCHEDULES
    from emergent_icl.training.step import INTERVENTIONS

__version__ = "0.4.0"

# In a checkout, the `configs` and `launch` subpackages lie beside this package.
_ROOT = pathlib.Path(__file__).resolve().parent.parent
if not (_ROOT / "emergent_icl" / "configs").is_dir():
    __path__.append(str(_ROOT))

os.environ.setdefault("EPATH_USE_TF", "0")  # Reach gs:// without importing TensorFlow.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# The module of each public name. It is imported on first use, so `--help` does not wait for JAX.
_HOMES = {
    "CALLBACKS": "training.experiment",
    "Experiment": "training.experiment",
    "HOOKS": "tasks.hooks",
    "LOSSES": "tasks.objectives",
    "METRICS": "tasks.objectives",
    "Run": "analysis.run",
    "Samples": "tasks.pairs.samples",
    "INTERVENTIONS": "training.step",
    "OPTIMIZERS": "training.optimizer",
    "SCHEDULES": "training.optimizer",
    "declare": "settings",
    "get_config": "training.configs",
    "heat_map": "analysis.mechanism",
    "load": "analysis.run",
    "measure": "analysis.measuring",
    "plot": "analysis.report.plotting",
    "pretrained": "analysis.run",
    "table": "analysis.report.frames",
}
__all__ = ["DivergedError", "UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'emergent_icl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"emergent_icl.{_HOMES[name]}"), name)
