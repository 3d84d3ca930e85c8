"""What a setting is."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from ml_collections import ConfigDict

from emergent_icl.errors import UserError, require

Change = Literal["never", "in stages", "on resuming"]
Value = bool | int | float | str | tuple[Any, ...]
NEEDS_PLUGIN = "One from your own file needs --plugin=FILE, or in Python an import."


class If(NamedTuple):
    """A condition under which a setting is read. Its text completes "It needs ..."."""

    text: str
    holds: Callable[[ConfigDict], object]


@dataclasses.dataclass(frozen=True)
class Setting:
    """The arguments of `declare`, and whether the setting is the package's own."""

    key: str
    default: Value
    help: str
    minimum: float | None
    maximum: float | None
    choices: Collection[str] | None
    may_change: Change
    only_if: If | None
    follows: Callable[[ConfigDict], Value] | None
    built_in: bool = False

    def check(self, value: Value) -> None:
        """Raises UserError unless the value, or each item of a tuple, is allowed."""
        for item in value if isinstance(value, tuple) else (value,):
            if self.choices is not None and not (isinstance(item, str) and item in self.choices):
                known = ", ".join(self.choices) or "none so far"
                hint = f" {NEEDS_PLUGIN}" if isinstance(self.choices, Mapping) else ""
                raise UserError(f"{self.key}={item!r} is unknown. Choose from: {known}.{hint}")
            if isinstance(item, int | float):
                low = -math.inf if self.minimum is None else self.minimum
                high = math.inf if self.maximum is None else self.maximum
                if not low <= item <= high or abs(item) == math.inf:
                    raise UserError(f"{self.key}={value} must be {self.range or 'finite'}.")

    @property
    def description(self) -> str:
        """The help text, followed by the choices or the range."""
        choices = ", ".join(f"`{choice}`" for choice in self.choices or ())
        limits = f"Choices: {choices}" if choices else self.range.capitalize()
        return " ".join(f"{text.rstrip('.')}." for text in (self.help, limits) if text)

    @property
    def range(self) -> str:
        """The minimum and maximum in words, or nothing if there are none."""
        if self.minimum is None:
            return "" if self.maximum is None else f"at most {self.maximum:,}"
        if self.maximum is None:
            return f"{self.minimum:,} or more"
        return f"between {self.minimum:,} and {self.maximum:,}"


SETTINGS: dict[str, Setting] = {}


def declare(
    key: str,
    default: Value,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Collection[str] | None = None,
    may_change: Change = "in stages",
    only_if: If | None = None,
    follows: Callable[[ConfigDict], Value] | None = None,
) -> None:
    """Adds a setting to every config made from now on.

    Args:
      key: A name, or a section and a name, such as `data.lies`.
      default: A bool, int, float, str or tuple, which fixes the type. A run saved before the
        setting existed takes this value, so it must be the one that changes nothing.
      help: What it means.
      minimum: The lowest value, of a number or of each number in a tuple.
      maximum: The highest.
      choices: The names that a str, or each item of a tuple, may be.
      may_change: `never` within a run, `in stages`, or `on resuming` if it affects no result.
      only_if: When it is read. At other times, a value for it is refused.
      follows: Gives its value from the other settings, unless the user has chosen one.

    Example:
      declare("data.lies", 0.0, "Share of wrong context labels", minimum=0, maximum=1)
    """
    require(
        re.fullmatch(r"([a-zA-Z]\w*\.)?[a-zA-Z]\w*", key),
        f"A setting's key is a name or section.name, such as data.lies, not {key!r}.",
    )
    for name in key.split("."):
        require(
            not hasattr(ConfigDict, name),
            f"Cannot declare {key}: every config has a method {name}. Rename it.",
        )
    require(
        type(default) in (bool, int, float, str, tuple),
        f"The default of {key} must be a bool, int, float, str or tuple, not {default!r}.",
    )
    require(
        may_change in ("never", "in stages", "on resuming"),
        f"may_change={may_change!r} must be 'never', 'in stages' or 'on resuming'.",
    )
    for other in SETTINGS.values():
        nested = other.key.startswith(f"{key}.") or key.startswith(f"{other.key}.")
        require(
            not nested and not (other.key == key and other.built_in),
            f"Cannot declare {key}: the setting {other.key} exists. Choose another key.",
        )
    setting = Setting(key, default, help, minimum, maximum, choices, may_change, only_if, follows)
    setting.check(default)
    SETTINGS[key] = setting


# Declares a setting that cannot change within a run.
fixed = functools.partial(declare, may_change="never")


def mark_built_in() -> None:
    """Marks the settings declared so far as the package's, which nobody may declare again."""
    for key, setting in SETTINGS.items():
        SETTINGS[key] = dataclasses.replace(setting, built_in=True)


def check_ranges(values: Mapping[str, Any]) -> None:
    """Raises UserError if any value, by dotted key, is outside its setting's range or choices."""
    for key, value in values.items():
        if key in SETTINGS:
            SETTINGS[key].check(value)
