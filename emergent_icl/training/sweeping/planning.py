"""Works out which runs a sweep stands for, and refuses a sweep that would mislead."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence

from ml_collections import ConfigDict

from emergent_icl import settings
from emergent_icl.errors import UserError, choose, log, require
from emergent_icl.runs import migrations
from emergent_icl.storage import files
from emergent_icl.training import configs, sweeps, unread
from emergent_icl.training.sweeping import manifests
from emergent_icl.training.sweeps import MOST_RUNS, Changes, Plan, PlannedRun, Sweep

_IRRELEVANT_TO_CLAIMS = re.compile(r"(\w+_)?seed|eval\w+|metrics|recipe")
_ONLY_FOR_SAVING = ("checkpoint_every", "checkpoint_per_decade", "keep_checkpoints")


def plan(
    name: str,
    sweep: Sweep,
    config: ConfigDict,
    seeds: int,
    flags: Changes | None = None,
    former_defaults: Changes | None = None,
) -> Plan:
    """Lists a sweep's runs.

    A point's changes override the user's choices, which override the sweep's base.

    Args:
      name: The sweep's name.
      sweep: Its points and base.
      config: The command's config, with its flags applied.
      seeds: How many each point gets, counting up from `config.seed`.
      flags: The settings that were given as flags. The sweep may not vary those.
      former_defaults: Those of the release that began the sweep.

    Returns:
      The sweep with its runs.

    >>> sweep = sweeps.grid({"data.p_bursty": [0.0, 0.9]})
    >>> runs = plan("bursts", sweep, configs.get_config("quick"), seeds=2).members
    >>> [(run.point.label, run.seed) for run in runs]
    [('0', 0), ('0', 1), ('0.9', 0), ('0.9', 1)]
    """
    flags = flags or {}
    former_defaults = former_defaults or {}
    _check_command(name, sweep, config, seeds, flags)
    _check_description(name, sweep)
    template = _template(name, sweep, config, flags, former_defaults)
    # Formats 1 and 2 let nothing follow the seed, and accepted values that nothing reads.
    is_early = migrations.began_before_format_3(former_defaults)

    point_configs = [settings.changed(template, point.changes) for point in sweep.points]
    members = []
    for point, point_config in zip(sweep.points, point_configs):
        try:
            prepared = configs.prepare(point_config, is_new=False)
        except UserError as error:
            raise UserError(f"Sweep {name}, point {point.label}: {error}") from None
        folder = _folder(config, prepared, {**sweep.base, **point.changes})
        for seed in range(config.seed, config.seed + min(seeds, point.seeds or seeds)):
            seed_values = {} if is_early else _tied_to_seed(point_config, seed)
            members.append(PlannedRun(point, folder, prepared, seed, seed_values))

    _require_distinct_seeds(name, members, config.seed)
    if not is_early:
        _require_read(name, sweep, point_configs)
    first = members[0].point_config
    if sweep.recipe:
        sweep = dataclasses.replace(sweep, departures=_departures(sweep, first, former_defaults))
    unmeasured = [
        check.evaluator
        for check in sweep.checks
        if check.evaluator.partition("/")[0] not in ("train", *first.evaluators)
    ]
    if unmeasured:
        log(
            f"Sweep {name} checks {', '.join(dict.fromkeys(unmeasured))}, which training does not "
            "measure. Its verdict waits for `evaluate --save` or `emergent_icl.measure`."
        )
    return Plan(
        name, sweep, members, settings.flatten(settings.resolved(template)), former_defaults
    )


def plan_in(
    root: files.Path, name: str, sweep: Sweep, config: ConfigDict, seeds: int, flags: Changes
) -> Plan:
    """As `plan`, but goes on with what an earlier release began under this name in `root`."""
    recorded = manifests.find(root, name)
    if recorded is None or not recorded.former_defaults:
        return plan(name, sweep, config, seeds, flags)
    migrations.mention(recorded.former_defaults, f"sweep {name}")
    was_redefined = name in migrations.REDEFINED_SWEEPS and name not in sweeps.SWEEPS
    if was_redefined and migrations.began_before_format_3(recorded.former_defaults):
        first = recorded.members[0].point_config
        keys = {*sweep.base, *migrations.SWEEP_BASES} - set(manifests.varied(recorded))
        sweep = dataclasses.replace(recorded.sweep, base={key: first[key] for key in keys})
    return plan(name, sweep, config, seeds, flags, recorded.former_defaults)


def _template(
    name: str, sweep: Sweep, config: ConfigDict, flags: Changes, former_defaults: Changes
) -> ConfigDict:
    """Returns the config that each point changes."""
    chosen = settings.chosen(config) | set(flags)
    if overruled := [f"{key}={config[key]}" for key in sorted(sweep.base.keys() & chosen)]:
        log(f"Sweep {name} takes your {', '.join(overruled)} in place of its own.")
    base = {key: value for key, value in sweep.base.items() if key not in chosen}
    return settings.changed(settings.changed(config, base), former_defaults, as_defaults=True)


def _tied_to_seed(config: ConfigDict, seed: int) -> Changes:
    """Returns the values, under `seed`, of the settings that change with the seed."""
    if not settings.has_ties(config):
        return {}
    own = settings.changed(config, {"seed": seed})
    found: dict[str, object] = {}
    for other_seed in (seed + 1, 0, 2**30 + 7):  # A tie such as `seed // 10` needs a distant one.
        other = settings.changed(config, {"seed": other_seed})
        found |= {key: own[key] for key in settings.differences(own, other) if key != "seed"}
    return found


def _require_distinct_seeds(name: str, members: Sequence[PlannedRun], first_seed: int) -> None:
    for member in members:
        if member.seed == first_seed:
            continue
        config = member.point_config
        follows_seed = {
            key: config[key] < 0 or key in member.seed_values for key in ("init_seed", "train_seed")
        }
        require(
            any(follows_seed.values()),
            f"With init_seed and train_seed both set, the seeds of sweep {name} would be one run. "
            "Leave one of them unset, or give --seeds=1.",
        )
        # `init_seed` has no effect on a warm start that takes every weight, but for interventions.
        takes_every_weight = config.init_from and not (config.init_modules or config.interventions)
        require(
            follows_seed["train_seed"] or member.seed_values or not takes_every_weight,
            f"With every weight from init_from, and train_seed set, the seeds of sweep {name} "
            "would be one run. Leave train_seed unset, or give --seeds=1.",
        )


def _require_read(name: str, sweep: Sweep, point_configs: Sequence[ConfigDict]) -> None:
    """Some point must read each setting that is varied or chosen. Not every point need."""
    varied = sorted({key for point in sweep.points for key in point.changes})
    resolved = [settings.resolved(config) for config in point_configs]
    reasons = {key: f": it needs {need}" for key, need in unread.among(varied, resolved).items()}
    reasons |= dict.fromkeys(_ONLY_FOR_SAVING, "")
    if not any(start < config.steps for config in resolved for start, _, _ in config.stages):
        reasons["stages"] = ": none begins within the steps"
    for key in varied:
        if key in reasons:
            raise UserError(f"Sweep {name} varies {key}, which changes nothing{reasons[key]}.")
    configs.require_read(point_configs)


def _departures(sweep: Sweep, first: ConfigDict, former_defaults: Changes) -> list[str]:
    """Lists the settings that matter in which the first point differs from its claim's recipe."""
    changes = {**former_defaults, **sweep.base, **sweep.points[0].changes}
    claimed = settings.resolved(configs.get_config(sweep.recipe, changes))
    departures = []
    for key in settings.differences(claimed, first):
        affects_results = key == "steps" or settings.SETTINGS[key].may_change != "on resuming"
        if affects_results and not _IRRELEVANT_TO_CLAIMS.fullmatch(key):
            departures.append(f"{key}={first[key]}")
    return departures


def _check_command(name: str, sweep: Sweep, config: ConfigDict, seeds: int, flags: Changes) -> None:
    require(re.fullmatch(r"\w[\w.-]*", name), f"Sweep name {name!r} must suit a file name.")
    labels = [point.label for point in sweep.points]
    require(labels and len(set(labels)) == len(labels), f"Sweep {name} needs points that differ.")
    most = MOST_RUNS // len(labels)
    require(1 <= seeds <= most, f"--seeds={seeds} must be between 1 and {most:,} for sweep {name}.")
    settings.check_ranges({"seed": config.seed + seeds - 1, "recipe": config.recipe})
    varied = {key for point in sweep.points for key in point.changes}
    require("seed" not in varied, f"Sweep {name} cannot vary seed. Use --seeds and --config.seed.")
    for key in sorted(varied & set(flags)):
        raise UserError(f"Sweep {name} varies {key}, so --config.{key} would be ignored. Drop it.")
    if replaced := sorted(varied & settings.chosen(config)):
        log(f"Sweep {name} varies {', '.join(replaced)}, in place of your config's value.")


def _check_description(name: str, sweep: Sweep) -> None:
    """Refuses what `report` could not use, before any run is paid for."""
    choose(dict.fromkeys(("steps", "sequences")), sweep.time, f"Sweep {name}: time")
    require(not isinstance(sweep.show, str), f"Sweep {name} needs show=({sweep.show!r},).")
    if sweep.facet:
        settings.require_setting(sweep.facet)
    for point in sweep.points:
        require(
            point.seeds is None or point.seeds >= 1,
            f"Sweep {name}, point {point.label}: seeds={point.seeds} must be 1 or more.",
        )
    known = {text for point in sweep.points for text in (point.label, point.group) if text}
    for check in sweep.checks:
        sides = (check.higher, check.lower)
        require(any(side in known for side in sides), f"Sweep {name} has no point in {sides}.")
        for side in sides:
            if isinstance(side, str):
                require(side in known, f"Sweep {name} has no point {side!r}.")
            elif check.reaches is not None:
                require(side > 0, f"Sweep {name}: a time of {side} {sweep.time} must be above 0.")


def _folder(config: ConfigDict, point_config: ConfigDict, set_by_sweep: Changes) -> str:
    """Names a point's folder by all its settings, so that sweeps share only identical points.

    The user's `steps` are left out, so that raising them extends the same runs.
    """
    # Names go by the former default, so that each folder's name still means the same settings.
    usual = settings.restored({"evaluators": migrations.FORMER_EVALUATORS})
    unusual = settings.differences(usual, point_config)
    identity = {key: point_config[key] for key in unusual}
    identity |= {"steps": set_by_sweep.get("steps", 0), "seed": 0}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=int).encode()).hexdigest()
    words = [
        f"{key.split('.')[1]}={sweeps.short_text(point_config[key])}"
        for key in settings.differences(config, point_config)
        if "." in key
    ]
    readable = re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", ",".join(words))[:90] or "base"
    return f"runs/{readable}-{digest[:6]}"
