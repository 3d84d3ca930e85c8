"""The command line. Flags stop here; every command is a call into the library.

Commands import what they need when they run, so that `--help` does not wait for JAX.
"""

import ast
import dataclasses
import gc
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from emergent_icl import config as settings
from emergent_icl.errors import DivergedError, Stopped, UserError, require, suggestion, tell

_REQUIRED = object()
# Name -> (default, help). The default's type is the flag's.
_FLAGS: dict[str, tuple[Any, str]] = {
    "config": (_REQUIRED, "quick, paper, a Python file with get_config(), or a run's config.json"),
    "workdir": (_REQUIRED, "a local directory or a gs:// path"),
    "plugin": ([], "a Python file that adds sources, kinds, encoders, cores or sweeps; repeatable"),
    "distributed": (False, "join the other hosts of a Cloud TPU pod or Slurm job"),
    "coordinator": ("", "HOST:PORT of process 0, to join a cluster without detection"),
    "num_processes": (0, "how many processes the cluster has"),
    "process_id": (-1, "which of them this is, from 0"),
    "step": (0, "the checkpoint; 0 for the latest"),
    "json": (False, "print one JSON object in place of a table"),
    "evaluators": ("", "names, separated by commas; by default the run's own"),
    "data_path": ("", "where the run's data is now, if it has moved"),
    "sequences": ("train", "train, or an evaluator such as icl or iwl"),
    "count": (6, "how many sequences"),
    "output": (_REQUIRED, "a .png or .pdf for a picture, or an .npz for the indices"),
    "sweep": ([], "a shipped sweep, one from your file, or all for the paper's six; repeatable"),
    "grid": ([], "KEY=VALUE,VALUE,... to vary; repeat it for a grid over several keys"),
    "seeds": (3, "runs per point, with seeds counting up from config.seed"),
    "parallel": (1, "runs at a time on this machine"),
    "shard": ("0/1", "I/N: run the Ith of N parts, counting from 0"),
    "list": (False, "list the runs and their states, and start none"),
    "corpus": ("", "a UTF-8 text file whose word frequencies make Figure 6b"),
    "name": (_REQUIRED, "the job's name: lower-case letters, digits and hyphens"),
    "zone": (_REQUIRED, "the Google Cloud zone"),
    "project": (_REQUIRED, "the Google Cloud project"),
    "accelerator": ("", "the slice, such as v5litepod-16, v4-32, v5p-8 or v6e-4"),
    "spot": (False, "use preemptible VMs, and request them again when they are taken"),
    "service_account": ("", "the workers' service account; by default the project's own"),
    "dry_run": (False, "print every command and run none"),
    "status": (False, "show the job's state"),
    "logs": (False, "show the end of the job's log"),
    "stop": (False, "save, stop the job and release its slice"),
}
_CLUSTER = ("distributed", "coordinator", "num_processes", "process_id")


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A parsed command line.

    Attributes:
      command: Its first word.
      flags: The command's own flags.
      overrides: The --config.KEY flags that were given.
      config: The config with those applied, for the commands that take one.
      rest: What follows `--`.
    """

    command: str
    flags: flags.FlagValues
    overrides: dict[str, Any]
    config: ConfigDict
    rest: list[str]


def demo(call: Invocation) -> None:
    """Train with and without burstiness on generated glyphs, and say what each model learned."""
    from emergent_icl.analysis import demo

    print(demo.run(call.flags.workdir))


def train(call: Invocation) -> None:
    """Train a config, or resume it, and print the last evaluation."""
    from emergent_icl.training import devices, experiment

    _claim_devices(call, [call.config])
    metrics = experiment.Experiment(call.config, call.flags.workdir).run()
    if devices.is_lead():
        print(_table(metrics))


def evaluate(call: Invocation) -> None:
    """Score a checkpoint."""
    from emergent_icl.analysis import run

    given = call.flags
    names = [name.strip() for name in given.evaluators.split(",")] if given.evaluators else None
    metrics = run.load(given.workdir, given.step or None).evaluate(names, path=given.data_path)
    print(json.dumps(metrics) if given.json else _table(metrics))


def sample(call: Invocation) -> None:
    """Draw a config's sequences, or save their indices."""
    from emergent_icl.analysis import samples

    samples.save(call.config, call.flags.sequences, call.flags.count, call.flags.output)
    print(call.flags.output)


def sweep(call: Invocation) -> None:
    """Train every point of one or more sweeps, for several seeds."""
    from emergent_icl.training import scheduler

    given = call.flags
    shard, plans = scheduler.shard_of(given.shard), sweep_plans(call)
    if not given.list:
        _claim_devices(call, [job.config for job in scheduler.jobs_of(plans)])
        python_files = [*given.plugin, *[given.config] * given.config.lower().endswith(".py")]
        scheduler.run(plans, given.workdir, given.parallel, shard, python_files)
    if listing := scheduler.listing(plans, given.workdir, shard):
        print(listing)


def report(call: Invocation) -> None:
    """Write figures, a CSV, verdicts and a web page for a run or a sweep."""
    from emergent_icl.analysis import report

    print(report.write(call.flags.workdir, call.flags.corpus))


def launch(call: Invocation) -> None:
    """Run train or sweep, given after --, on a Cloud TPU slice."""
    from emergent_icl.launch import command

    command.main(call)


# Name -> (function, its flags, defaults that differ from those above).
_COMMANDS: dict[str, tuple[Callable[[Invocation], None], Sequence[str], dict[str, Any]]] = {
    "demo": (demo, ["workdir"], {"workdir": "runs/demo"}),
    "train": (train, ["config", "workdir", "plugin", *_CLUSTER], {}),
    "evaluate": (evaluate, ["workdir", "step", "json", "evaluators", "data_path", "plugin"], {}),
    "sample": (sample, ["config", "sequences", "count", "output", "plugin"], {}),
    "sweep": (
        sweep,
        [
            *("config", "workdir", "sweep", "grid", "seeds", "parallel", "shard", "list", "plugin"),
            *_CLUSTER,
        ],
        {},
    ),
    "report": (report, ["workdir", "corpus", "plugin"], {}),
    "launch": (
        launch,
        [
            *("name", "zone", "project", "accelerator", "spot", "service_account"),
            *("dry_run", "status", "logs", "stop"),
        ],
        {},
    ),
}


def main() -> None:
    gc.set_threshold(50_000)  # At the default, collecting takes a tenth of a start-up.
    status = run(sys.argv[1:])
    if status and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stdout.flush()
        os._exit(status)  # A normal exit would wait for hosts that are waiting for this one.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status."""
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if not own or {"help", "--help", "-h", "--helpfull"} & {own[0], *_options(own)}:
        print(_help(own[0] if own else ""))
        return 0
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        call = parse(arguments)
        _COMMANDS[call.command][0](call)
    except (UserError, DivergedError, OSError) as error:
        tell(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as stop:
        tell(str(stop) or "Stopped.")
        return 128 + (stop.signal_number if isinstance(stop, Stopped) else 2)
    return 0


def parse(arguments: Sequence[str]) -> Invocation:
    command, *own = arguments
    require(
        command in _COMMANDS,
        f"There is no command {command!r}. Choose from: {', '.join(_COMMANDS)}.",
    )
    rest: list[str] = []
    if "--" in own:
        own, rest = own[: own.index("--")], own[own.index("--") + 1 :]
    specs = _specs(command)
    values = flags.FlagValues()
    for name, (default, text) in specs.items():
        define: Any = {bool: flags.DEFINE_bool, int: flags.DEFINE_integer}.get(type(default))
        define = define or (flags.DEFINE_multi_string if default == [] else flags.DEFINE_string)
        define(name, "" if default is _REQUIRED else default, text, flag_values=values)
    try:
        _, *others = values([command, *own], known_only=True)
    except flags.Error as error:
        raise UserError(str(error)) from None
    for option in _options(others):
        name = option.lstrip("-").partition("=")[0]
        is_override = "config" in specs and name.startswith(("config.", "noconfig."))
        require(is_override, f"{command} has no flag --{name}.{suggestion(name, specs)}")
    for name, (default, text) in specs.items():
        require(
            default is not _REQUIRED or values[name].value, f"{command} needs --{name}: {text}."
        )
    for path in values.plugin if "plugin" in specs else ():
        settings.run_file(path)
    config = settings.get_config(values.config) if "config" in specs else settings.defaults()
    overrides = _overrides(config, others)
    require(command == "launch" or not rest, f"{command} takes nothing after --.")
    return Invocation(command, values, overrides, settings.changed(config, overrides), rest)


def sweep_plans(call: Invocation) -> list[Any]:
    from emergent_icl.training import sweeps

    axes = {}
    for axis in call.flags.grid:
        key, _, text = axis.removeprefix("config.").partition("=")
        require(text, f"--grid={axis} must be KEY=VALUE,VALUE,..., such as data.p_bursty=0,0.9.")
        require(key not in axes, f"--grid names {key} twice. Give all its values at once.")
        try:
            items = list(map(str, ast.literal_eval(f"[{text}]")))
        except (ValueError, SyntaxError):  # Bare words.
            items = [item.strip() for item in text.split(",")]
        axes[key] = [_overrides(call.config, [f"--config.{key}={item}"])[key] for item in items]
    require(not (axes and call.flags.sweep), "Give --sweep or --grid; the two are not crossed.")
    chosen = sweeps.named(call.flags.sweep, call.config.recipe)
    if axes:
        chosen["-".join(key.rpartition(".")[2] for key in axes)] = sweeps.grid(axes)
    require(chosen, "sweep needs --sweep=NAME, such as burstiness or all, or --grid=KEY=A,B.")
    return [
        sweeps.plan(name, sweep, call.config, call.flags.seeds, call.overrides)
        for name, sweep in chosen.items()
    ]


def _overrides(config: ConfigDict, arguments: list[str]) -> dict[str, Any]:
    """Reads --config.KEY flags with `config_flags`, after naming the mistakes it would not."""
    known = settings.flatten(config)
    keys = [option.partition("=")[0].partition(".")[2] for option in _options(arguments)]
    for key in keys:
        settings.require_setting(key, known)
    values, argv = flags.FlagValues(), ["emergent-icl", *arguments]
    copy = settings.complete(config)
    config_flags.DEFINE_config_dict("config", copy, flag_values=values, sys_argv=argv)
    try:
        _, *stray = values(argv)
    except (flags.Error, ValueError, TypeError) as error:
        raise UserError(str(error)) from None
    require(not stray, f"Unexpected argument {' '.join(stray)}. Flags look like --name=value.")
    parsed = settings.flatten(values.config)
    return {key: _words(parsed[key]) for key in keys}


def _words(value: Any) -> Any:
    """Lets a tuple of names be written icl,iwl, which `config_flags` reads as one name."""
    if isinstance(value, tuple) and all(isinstance(part, str) for part in value):
        return tuple(re.findall(r"[^\s,()]+", ",".join(value)))
    return value


def _options(arguments: Sequence[str]) -> list[str]:
    return [word for word in arguments if word.startswith("-") and not word[1:2].isdigit()]


def _specs(command: str) -> dict[str, tuple[Any, str]]:
    _, names, defaults = _COMMANDS[command]
    return {name: (defaults.get(name, _FLAGS[name][0]), _FLAGS[name][1]) for name in names}


def _claim_devices(call: Invocation, configs: Sequence[ConfigDict]) -> None:
    from emergent_icl.training import devices

    if any(call.flags[name].value != _FLAGS[name][0] for name in _CLUSTER):
        given = call.flags
        devices.join_cluster(given.coordinator, given.num_processes, given.process_id)
    else:
        devices.divide_cpu(configs)


def _help(command: str) -> str:
    if command not in _COMMANDS:
        lines = [f"  {name:10}{function.__doc__}" for name, (function, *_) in _COMMANDS.items()]
        usage = "usage: emergent-icl COMMAND [--flag=value ...]"
        return "\n".join([usage, "", *lines, "", "emergent-icl COMMAND --help lists its flags."])
    lines = [f"emergent-icl {command}: {_COMMANDS[command][0].__doc__}", ""]
    for name, (default, text) in _specs(command).items():
        note = " (required)" if default is _REQUIRED else f" [{default}]" if default else ""
        lines.append(f"  --{name:17}{text}{note * (default != -1)}")
    if "config" in _specs(command):
        lines += ["", "--config.KEY=VALUE changes a setting. KEY, with its value in quick | paper:"]
        quick, paper = (settings.flatten(settings.get_config(name)) for name in settings.SHIPPED)
        for key, value in quick.items():
            lines.append(f"  {key:25}{value!r}{f' | {paper[key]!r}' * (paper[key] != value)}")
    return "\n".join(lines)


def _table(metrics: dict[str, float]) -> str:
    columns = ("accuracy", "open_accuracy", "from_context", "loss")
    names = [key.removesuffix("/accuracy") for key in metrics if key.endswith("/accuracy")]
    step = f"step {metrics['step']}"
    width = max(map(len, [step, *names]))
    lines = [f"{step:{width}}" + "".join(f"{column:>15}" for column in columns)]
    for name in [*names, *["train"] * ("train/loss" in metrics)]:
        cells = (metrics.get(f"{name}/{column}") for column in columns)
        lines.append(
            f"{name:{width}}" + "".join(" " * 15 if c is None else f"{c:15.3f}" for c in cells)
        )
    return "\n".join(lines)
