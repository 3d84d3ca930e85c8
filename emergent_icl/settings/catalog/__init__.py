"""Every setting of the package. The defaults are the paper's values."""

from emergent_icl.settings import declarations
from emergent_icl.settings.catalog import data, model, run

declarations.mark_built_in()
