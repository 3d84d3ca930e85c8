"""Settings: their declarations, the configs that hold their values, and users' files."""

from emergent_icl.settings import catalog
from emergent_icl.settings.declarations import SETTINGS, If, check_ranges, declare
from emergent_icl.settings.reading import components, offer, reads
from emergent_icl.settings.values import (
    changed,
    chosen,
    defaults,
    differences,
    flatten,
    has_ties,
    require_declared,
    require_setting,
    resolved,
    restored,
)
