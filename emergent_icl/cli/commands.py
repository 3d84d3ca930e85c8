"""The commands. Each imports what it needs when it runs, so that `--help` does not wait for JAX."""

import functools
import json
from typing import TYPE_CHECKING, Any, Literal

from absl.flags import FlagValues

from emergent_icl.cli.flags import REQUIRED, Command, Invocation
from emergent_icl.errors import require

if TYPE_CHECKING:
    from emergent_icl.training.sweeps import Plan

Flags = dict[str, tuple[object, str]]  # The default and the help of each flag.
_MOST_COLUMNS = 6  # With more measures than this, the table is transposed.
_FIRST_MEASURES = ("accuracy", "open_accuracy", "from_context", "loss")
_NARROWEST_COLUMN = 13


def demo(call: Invocation) -> None:
    """Train with and without burstiness on generated glyphs, and say what each model learned."""
    from emergent_icl.analysis import demo

    print(demo.run(call.flags.workdir))


def train(call: Invocation) -> None:
    """Train a config, or resume it, and print the last evaluation."""
    from emergent_icl.training import cluster, experiment

    hosts = _hosts(call.flags)
    is_lead = cluster.join(*hosts) if hosts else True
    metrics = experiment.Experiment(call.config, call.flags.workdir).run()
    if is_lead:
        print(_table(metrics))


def evaluate(call: Invocation) -> None:
    """Score a checkpoint, or every checkpoint of a run, a sweep or a folder."""
    from emergent_icl.analysis import rescoring, run

    given = call.flags
    names = [name.strip() for name in given.evaluators.split(",")] if given.evaluators else None
    sequences = given.sequences if given["sequences"].present else None
    data = _test_settings(given.data)
    step = _step(given.step)
    require(given.save or not given.replace, "--replace needs --save.")
    if step != "all" and not given.save:
        loaded = run.load(given.workdir, None if step == "latest" else step)
        metrics = loaded.evaluate(names, sequences=sequences, path=given.data_path, **data)
        print(json.dumps(metrics) if given.json else _table(metrics))
        return

    frame = rescoring.score(
        given.workdir,
        names,
        step,
        sequences=sequences,
        data=data,
        data_path=given.data_path,
        save=given.save,
        replace=given.replace,
    )
    if given.json:
        for _, row in frame.iterrows():
            print(json.dumps(row.dropna().to_dict()))
    else:
        print(frame.to_string(index=False, float_format="{:.3f}".format, na_rep=""))


def export(call: Invocation) -> None:
    """Write a checkpoint's weights, with the run's config and metrics, as one file."""
    from emergent_icl.analysis import run

    given = call.flags
    loaded = run.load(given.workdir, None if given.step == -1 else given.step)
    loaded.export(given.output, given.sources)
    print(given.output)


def sample(call: Invocation) -> None:
    """Draw a config's sequences, or save their indices."""
    from emergent_icl.analysis import previews

    previews.save(call.config, call.flags.sequences, call.flags.count, call.flags.output)
    print(call.flags.output)


def sweep(call: Invocation) -> None:
    """Train every point of one or more sweeps, for several seeds."""
    from emergent_icl.training import cluster, configs
    from emergent_icl.training.sweeping import scheduler

    given = call.flags
    hosts = _hosts(call.flags)
    is_lead = True
    shard = scheduler.shard_of(given.shard)
    plans = sweep_plans(call, given.workdir)
    if not given.list:
        if hosts and given.spread:
            is_lead = cluster.join(*hosts)
        elif hosts:
            cluster.stand_alone()
        prepare = functools.partial(configs.load, given.plugin, given.config)
        scheduler.run(
            plans,
            given.workdir,
            given.parallel,
            shard,
            prepare,
            given.spread,
            bool(hosts),
            given.stack,
        )
    if is_lead:
        print(scheduler.listing(plans, given.workdir, shard))


def status(call: Invocation) -> None:
    """List the runs of a sweep or folder, with their states, steps and latest metrics."""
    from emergent_icl.analysis import status

    print(status.table(status.read(call.flags.workdir)))


def drop(call: Invocation) -> None:
    """Take abandoned points out of a sweep. Their runs are not deleted."""
    from emergent_icl.training.sweeping import manifests

    remaining = manifests.drop(call.flags.workdir, call.flags.point, call.flags.sweep)
    print(f"The points that remain: {', '.join(map(repr, remaining)) or 'none'}.")


def report(call: Invocation) -> None:
    """Write figures, tables, verdicts and a web page for a run, a sweep or a folder of runs."""
    from emergent_icl.analysis.report import page

    metrics = [name.strip() for name in call.flags.metrics.split(",") if name.strip()]
    print(page.write(call.flags.workdir, call.flags.corpus, metrics))


def sweep_plans(call: Invocation, workdir: str) -> list["Plan"]:
    """Returns a plan for each sweep that --sweep or --grid names.

    Args:
      call: A parsed `sweep` command.
      workdir: If not empty, a sweep that was begun there keeps its order of axes and its defaults.
    """
    from emergent_icl import settings
    from emergent_icl.settings import parsing
    from emergent_icl.storage import files
    from emergent_icl.training import sweeps
    from emergent_icl.training.sweeping import manifests, planning

    axes = {}
    for axis in call.flags.grid:
        key, _, text = axis.removeprefix("config.").partition("=")
        require(text, f"--grid={axis} must be KEY=VALUE,VALUE,..., such as data.p_bursty=0,0.9.")
        require(key not in axes, f"--grid names {key} twice. Give all its values at once.")
        settings.require_setting(key)
        axes[key] = parsing.values_of(key, text)
    require(not (axes and call.flags.sweep), "Give --sweep or --grid; the two are not crossed.")
    chosen = sweeps.named(call.flags.sweep, call.config)
    if axes:
        keys = manifests.order_of_axes(files.as_path(workdir), list(axes)) if workdir else axes
        chosen[sweeps.grid_name(keys)] = sweeps.grid({key: axes[key] for key in keys})
    require(chosen, "sweep needs --sweep=NAME, such as burstiness or all, or --grid=KEY=A,B.")
    plan = functools.partial(planning.plan_in, files.as_path(workdir)) if workdir else planning.plan
    return [
        plan(name, sweep, call.config, call.flags.seeds, call.overrides)
        for name, sweep in chosen.items()
    ]


def _step(text: str) -> Literal["all", "latest"] | int:
    """Reads the --step of `evaluate`."""
    if text == "all":
        return "all"
    if text == "-1":
        return "latest"
    require(text.isdecimal(), f"--step={text} must be a step, -1 for the latest, or all.")
    return int(text)


def _test_settings(given: list[str]) -> dict[str, Any]:
    """Reads the --data flags of `evaluate`, into values by their names without `data.`."""
    from emergent_icl import settings
    from emergent_icl.settings import parsing

    values = {}
    for flag in given:
        name, equals, text = flag.removeprefix("data.").partition("=")
        require(equals, f"--data={flag} must be NAME=VALUE, such as ways=4.")
        require(name != "path", "Give the data's path as --data_path.")
        require(name not in values, f"--data names {name} twice.")
        settings.require_setting(f"data.{name}")
        values[name] = parsing.value_of(f"data.{name}", text)
    return values


def _hosts(given: FlagValues) -> tuple[str, int, int] | None:
    """Returns the arguments of `cluster.join`, if the flags say that there are other hosts."""
    arguments = given.coordinator, given.num_processes, given.process_id
    return arguments if given.distributed or arguments != ("", 0, -1) else None


def _use_every_core(given: FlagValues) -> None:
    """Splits the CPU now, because a user's file that makes an array starts JAX with one device."""
    from emergent_icl.training import cores

    if not _hosts(given):
        cores.split_into_devices()


def _table(metrics: dict[str, float]) -> str:
    """Lays out one evaluation, with a row for each evaluator and a column for each measure."""
    cells: dict[str, dict[str, str]] = {}
    for key, value in metrics.items():
        if "/" in key:
            evaluator, _, measure = key.partition("/")
            cells.setdefault(evaluator, {})[measure] = f"{value:.3f}"
    measures = dict.fromkeys(key.partition("/")[2] for key in metrics if "/" in key)
    columns = [measure for measure in _FIRST_MEASURES if measure in measures]
    columns += [measure for measure in measures if measure not in _FIRST_MEASURES]

    rows = [[f"step {metrics['step']}", *columns]]
    for evaluator in sorted(cells, key=lambda name: name == "train"):  # Training goes last.
        rows.append([evaluator, *(cells[evaluator].get(measure, "") for measure in columns)])
    if len(columns) > _MOST_COLUMNS:
        rows = [list(column) for column in zip(*rows)]

    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for label, *values in rows:
        line = label.ljust(widths[0])
        for text, width in zip(values, widths[1:]):
            line += text.rjust(max(width, _NARROWEST_COLUMN) + 2)
        lines.append(line)
    return "\n".join(lines)


_WORKDIR = {"workdir": (REQUIRED, "a local directory or a gs:// path")}
_PLUGIN: Flags = {
    "plugin": ([], "a Python file of your own settings, kinds, models, hooks or sweeps")
}
_CONFIG = {
    "config": (REQUIRED, "a shipped config, a Python file with get_config(), or a config.json"),
    **_PLUGIN,
}
_EXPORT = {
    "workdir": (REQUIRED, "a run directory, an exported file or pretrained:paper"),
    "step": (-1, "the checkpoint; -1 for the latest, and 0 for the initial weights"),
    "output": (REQUIRED, "an .npz file"),
    "sources": (False, "include the text of your own files, which may hold keys"),
}
_CLUSTER: Flags = {
    "distributed": (False, "work with the other hosts of a Cloud TPU pod or Slurm job"),
    "coordinator": ("", "HOST:PORT of process 0, to join a cluster without detection"),
    "num_processes": (0, "how many processes the cluster has"),
    "process_id": (-1, "which of them this is, from 0"),
}
_EVALUATE: Flags = {
    "workdir": (
        REQUIRED,
        "a run, an exported file or pretrained:paper; with --step=all or --save, any folder",
    ),
    "step": ("-1", "the checkpoint; -1 for the latest, 0 for the initial weights, or all"),
    "evaluators": ("", "names, separated by commas; by default the run's own"),
    "sequences": (0, "how many for each evaluator; by default the run's eval_sequences"),
    "data": ([], "a test setting, such as ways=4; repeat it for several"),
    "data_path": ("", "where the run's data is now, if it has moved"),
    "save": (False, "keep the results with each run, for table, plot and report"),
    "replace": (False, "replace saved results of the same names that were computed otherwise"),
    "json": (False, "print a JSON object for each checkpoint, in place of a table"),
}
_SAMPLE = {
    "sequences": ("train", "train, or an evaluator such as icl or iwl"),
    "count": (6, "how many sequences"),
    "output": (REQUIRED, "a .png or .pdf for a picture, or an .npz for the indices"),
}
_SWEEP: Flags = {
    "sweep": ([], "a shipped sweep, one from your file, or all for the paper's six"),
    "grid": ([], "KEY=VALUE,VALUE,... to vary; repeat it for a grid over several keys"),
    "seeds": (3, "runs per point, with seeds counting up from config.seed"),
    "parallel": (0, "runs at a time on this host; 0 for one on each device or CPU core"),
    "stack": (
        0,
        "runs that train in one program; 0 for 1 on a CPU, or as many as suit an accelerator",
    ),
    "spread": (False, "train one run at a time, over all devices of all hosts"),
    "shard": ("0/1", "I/N: run the Ith of N parts, counting from 0"),
    "list": (False, "list the runs and their states, and start none"),
}
_REPORT = {
    "metrics": ("", "the metrics to show, separated by commas, such as icl,train/loss"),
    "corpus": ("", "a UTF-8 text file whose word frequencies make Figure 6b"),
}

_DROP = {
    "point": ([], "the label of a point; repeat it for several"),
    "sweep": ("", "the sweep's name, if the work directory has several"),
}

COMMANDS = {
    "demo": Command(demo, {"workdir": ("runs/demo", "where to train")}),
    "train": Command(train, {**_CONFIG, **_WORKDIR, **_CLUSTER}, prepare=_use_every_core),
    "evaluate": Command(evaluate, {**_EVALUATE, **_PLUGIN}),
    "export": Command(export, _EXPORT),
    "sample": Command(sample, {**_CONFIG, **_SAMPLE}),
    "sweep": Command(sweep, {**_CONFIG, **_WORKDIR, **_SWEEP, **_CLUSTER}),
    "status": Command(status, _WORKDIR),
    "drop": Command(drop, {**_WORKDIR, **_DROP}),
    "report": Command(report, {**_WORKDIR, **_REPORT, **_PLUGIN}),
}
