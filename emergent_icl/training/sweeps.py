"""What a sweep is: its points, the checks of its claim, and the runs that it stands for."""

import dataclasses
import importlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import choose, require

Changes = Mapping[str, Any]  # Values of settings, by dotted key.
MOST_RUNS = 100_000


@dataclasses.dataclass(frozen=True)
class Point:
    """One config of a sweep.

    Attributes:
      label: Its name in figures, tables and checks.
      changes: The settings that it sets, by dotted key.
      group: Shared by the points of a hyperparameter search.
      seeds: The most seeds that it gets, however many the sweep has.

    Example:
      Point("no bursts", {"data.p_bursty": 0.0})
    """

    label: str
    changes: Changes
    group: str = ""
    seeds: int | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """Says that a metric is higher on one side than on the other.

    A side is a point's label, a group (its best point stands for it) or a fixed number.

    Attributes:
      evaluator: A metric's key, such as `icl/loss`. A bare `icl` means `icl/accuracy`.
      higher: The side that should be higher.
      lower: The side that should be lower.
      margin: The least difference that counts: 0.05 between points, and 0 against a number.
        A negative margin says that `higher` is at most that much lower.
      reaches: Compare the times at which runs first cross this level, so that `higher` is later.
        The margin is then a share of the earlier time.

    Example:
      Check("icl", higher="bursts", lower="no bursts")
      Check("icl", higher="bursts", lower=0.75)
    """

    evaluator: str
    higher: str | float
    lower: str | float
    margin: float | None = None
    reaches: float | None = None


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Points that each change a common `base`.

    Attributes:
      points: The configs to compare.
      base: Settings for every point, by dotted key. The user's own choices override them.
      title: The heading of the report's section.
      axis: What the points' labels are values of.
      show: The metrics to plot, named as in a `Check`.
      bars: Plot each point's mean over the last fifth of training, in place of curves.
      claim: What the checks, all together, establish.
      checks: Comparisons that must all hold for the claim to count as reproduced.
      time: What curves and `reaches` count: `steps` or `sequences`.
      log_time: Draw time on a logarithmic axis.
      facet: A setting whose values each get a row of curves.
      published: Someone else's values, by a point's label or group and then by metric.
      source: Whose values `published` has, and how they were measured.
      recipe: The config at whose settings the claim is made.
      departures: The settings, such as `data.pairs=1`, in which the runs differ from that config.
        If there are any, the claim is not judged. Planning fills them in.

    Example:
      SWEEPS["bursts"] = Sweep(
          [Point("none", {"data.p_bursty": 0.0}), Point("all", {"data.p_bursty": 1.0})],
          claim="Bursts raise in-context learning.",
          checks=[Check("icl", higher="all", lower="none")],
      )
    """

    points: Sequence[Point]
    base: Changes = dataclasses.field(default_factory=dict)
    title: str = ""
    axis: str = ""
    show: Sequence[str] = ("icl", "iwl")
    bars: bool = False
    claim: str = ""
    checks: Sequence[Check] = ()
    time: str = "steps"
    log_time: bool = False
    facet: str = ""
    published: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    source: str = ""
    recipe: str = ""
    departures: Sequence[str] = ()


# Users add their own sweeps here. They apply to any config.
SWEEPS: dict[str, Sweep] = {}


def grid(axes: Mapping[str, Sequence[Any]], **fields: Any) -> Sweep:
    """Makes a sweep over every combination of values.

    Args:
      axes: The values to try, by dotted key.
      **fields: Any other fields of `Sweep`.

    Returns:
      A sweep whose points are labelled by their values.

    >>> sweep = grid({"data.p_bursty": [0.0, 0.9], "model.core": ["gru"]})
    >>> [point.label for point in sweep.points]
    ['0, gru', '0.9, gru']
    """
    size = math.prod(map(len, axes.values()))
    require(size <= MOST_RUNS, f"A grid may have {MOST_RUNS:,} points, not {size:,}.")
    points = [
        Point(", ".join(map(short_text, values)), dict(zip(axes, values)))
        for values in itertools.product(*axes.values())
    ]
    fields.setdefault("axis", ", ".join(axes))
    return Sweep(points, **fields)


def grid_name(keys: Iterable[str]) -> str:
    """Names the sweep that `--grid` makes of these keys.

    >>> grid_name(["data.p_bursty", "model.core"])
    'p_bursty-core'
    """
    return "-".join(key.rpartition(".")[2] for key in keys)


def short_text(value: object) -> str:
    """Writes a value as it appears in a label or a folder's name."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def named(names: Sequence[str], config: ConfigDict) -> dict[str, Sweep]:
    """Looks up the sweeps that `--sweep` names.

    Args:
      names: Each may list several, separated by commas. `all` stands for the paper's six.
      config: Its recipe sets the scale of the paper's sweeps.

    Returns:
      The sweeps, by name.
    """
    shipped = importlib.import_module("emergent_icl.configs.sweeps")
    of_paper = shipped.get_sweeps(config)
    studies = importlib.import_module("emergent_icl.configs.studies").get_sweeps()
    known = {**of_paper, **studies, **SWEEPS}
    found: dict[str, Sweep] = {}
    for name in (name.strip() for listed in names for name in listed.split(",")):
        require(
            of_paper or name in known or name not in ("all", *shipped.MAKERS),
            f"--sweep={name} is the paper's, and needs a config that builds on "
            f"{', '.join(shipped.BASES)}, not {config.recipe}.",
        )
        if name == "all":
            found |= {make.__name__: of_paper[make.__name__] for make in shipped.SIX}
        else:
            found[name] = choose(known, name, "--sweep")
    return found


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One run of a sweep.

    Attributes:
      point: The point that it is a seed of.
      point_folder: The point's folder, within the work directory.
      point_config: The point's resolved config, which has the first seed.
      seed: This run's seed.
      seed_values: This run's values of the settings that are tied to the seed.
    """

    point: Point
    point_folder: str
    point_config: ConfigDict
    seed: int
    seed_values: Changes = dataclasses.field(default_factory=dict)

    @property
    def folder(self) -> str:
        """The run directory, within the work directory."""
        return f"{self.point_folder}/seed{self.seed}"

    @property
    def config(self) -> ConfigDict:
        """The run's own config."""
        return settings.changed(self.point_config, {"seed": self.seed, **self.seed_values})

    def at(self, point_folder: str) -> "PlannedRun":
        """Returns this run, with its point in another folder."""
        return dataclasses.replace(self, point_folder=point_folder)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep with its runs.

    Attributes:
      name: The sweep's name, which is also that of its manifest.
      sweep: Its points and its claim.
      members: Its runs, point by point.
      common: Every setting's value before a point changes it. None means unknown.
      former_defaults: The former defaults that it goes on with, if an earlier release began it.
      dropped: The labels of the points that were dropped from it.
    """

    name: str
    sweep: Sweep
    members: Sequence[PlannedRun]
    common: Changes = dataclasses.field(default_factory=dict)
    former_defaults: Changes = dataclasses.field(default_factory=dict)
    dropped: Sequence[str] = ()
