"""When does in-context learning emerge? An implementation of Chan et al. 2022."""

import importlib
import os
import pathlib
from typing import TYPE_CHECKING, Any

from emergent_icl.errors import DivergedError, UserError

if TYPE_CHECKING:
    from emergent_icl.analysis.run import Run, load
    from emergent_icl.config import get_config
    from emergent_icl.training.experiment import Experiment

__all__ = ["DivergedError", "Experiment", "Run", "UserError", "get_config", "load"]

# In a checkout, the `configs` and `launch` subpackages lie beside this package.
_ROOT = pathlib.Path(__file__).resolve().parent.parent
if not (_ROOT / "emergent_icl" / "configs").is_dir():
    __path__.append(str(_ROOT))

os.environ.setdefault("EPATH_USE_TF", "0")  # Reach gs:// without importing TensorFlow.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# Imported on first use, so that `--help` does not wait for JAX.
_HOMES = {
    "Experiment": "training.experiment",
    "Run": "analysis.run",
    "get_config": "config",
    "load": "analysis.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'emergent_icl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"emergent_icl.{_HOMES[name]}"), name)
