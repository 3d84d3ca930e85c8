"""Settings: their declarations, the configs that hold their values, and users' files."""

from emergent_icl.settings.declarations import SETTINGS, Setting, check_ranges, declare
from emergent_icl.settings.values import (
    changed,
    chosen,
    complete,
    defaults,
    differences,
    flatten,
    require_setting,
    resolved,
    restored,
    unchosen,
)

__all__ = [
    "SETTINGS",
    "Setting",
    "changed",
    "check_ranges",
    "chosen",
    "complete",
    "declare",
    "defaults",
    "differences",
    "flatten",
    "require_setting",
    "resolved",
    "restored",
    "unchosen",
]
