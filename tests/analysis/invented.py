"""Run directories that hold invented measurements."""

import json

from emergent_icl.analysis.report import studies
from emergent_icl.runs.directory import FORMAT
from emergent_icl.storage import files
from emergent_icl.training.sweeping import manifests, planning
from tests import helpers


def rows(curves, steps):
    """`curves` gives by key a level, or a value for each step, of which None is not measured."""
    lists = {key: c if isinstance(c, list) else [c] * len(steps) for key, c in curves.items()}
    return [
        {"step": step} | {k: v for k, v in zip(lists, values) if v is not None}
        for step, values in zip(steps, zip(*lists.values()))
    ]


def run(path, config, curves, steps=range(1, 11), **record):
    """`curves` is as for `rows`, the curve of `icl/accuracy` alone, or "diverged"."""
    data = {"fingerprint": "f", "source": "glyphs", "training_labels": 32}
    facts = {"data": data, "chances": {"icl": 0.5, "iwl": 0.0}, "computation": {"digests": {}}}
    if curves == "diverged":
        curves, facts["diverged_by_step"] = {}, 1
    measured = rows(curves if isinstance(curves, dict) else {"icl/accuracy": curves}, steps)
    path.mkdir(parents=True)
    (path / "run.json").write_text(json.dumps({"emergent_icl_format": FORMAT, **facts, **record}))
    (path / "config.json").write_text(json.dumps(config.to_dict()))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in measured))


def config(changes=None):
    """Of 10 steps, with an evaluation at each."""
    return helpers.tiny({"steps": 10, "eval_every": 1, **(changes or {})})


def sweep(root, description, curves, changes=None, name="s", records=None, seeds=3, **common):
    """Writes each point's seeds. `curves` is a function of the config, or a list; None is new."""
    plan = planning.plan(name, description, config(changes), seeds=seeds)
    manifests.write(files.as_path(root), plan)
    if callable(curves):
        curves = [curves(member.config) for member in plan.members]
    for index, (member, curve) in enumerate(zip(plan.members, curves, strict=True)):
        if curve is not None:
            run(
                root / member.folder,
                member.config,
                curve,
                **common | (records or {}).get(index, {}),
            )
    return next(study for study in studies.collect(root) if study.name == name)
