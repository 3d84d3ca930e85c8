"""The paper's central result in a minute or so, on generated glyphs."""

from emergent_icl import plots
from emergent_icl.analysis.report import figures, studies
from emergent_icl.runs.checkpoints import Row
from emergent_icl.storage import files
from emergent_icl.training import configs, sweeps
from emergent_icl.training.sweeping import planning, scheduler

# Each glyph has five distorted drawings. That is few enough to memorise, and enough that a query
# never repeats a drawing from its context.
SWEEP = sweeps.Sweep(
    [
        sweeps.Point("with bursts", {"data.p_bursty": 0.9}),
        sweeps.Point("without bursts", {"data.p_bursty": 0.0}),
    ],
    base={
        "steps": 3_000,
        "eval_every": 250,
        "evaluators": ("icl", "iwl"),
        "data.source": "glyphs",
        "data.num_classes": 3_200,
        "data.exemplars": 5,
    },
    title="The same model and glyphs, trained with and without bursts",
)


def run(workdir: files.PathLike) -> str:
    """Trains both models, saves their curves, and says what each learned."""
    root = files.as_path(workdir)
    plan = planning.plan_in(root, "demo", SWEEP, configs.get_config("quick"), 1, {})
    scheduler.run([plan], workdir)
    (study,) = (study for study in studies.collect(workdir) if study.name == "demo")
    path = root / "curves.png"
    files.write(path, plots.render(figures.draw(study).figure(), "png", dpi=250))
    lines = [sentence(pool.label, pool.runs[0].rows[-1]) for pool in study.pools]
    return "\n".join([*lines, f"Curves: {path}"])


def sentence(training: str, row: Row) -> str:
    """Says what a model learned, from its last evaluation. `training` says how it was trained."""
    icl = row["icl/accuracy"]
    iwl = row["iwl/accuracy"]
    learned = {
        (True, False): "learned to read its context",
        (False, True): "memorised instead",
        (True, True): "learned both to read its context and to memorise",
        (False, False): "learned neither to read its context nor to memorise",
    }[icl >= 0.75, iwl >= 0.5]
    return (
        f"Trained {training}, the model {learned}: it labels {icl:.0%} of new glyphs correctly "
        f"from examples (chance is 50%), and {iwl:.0%} of its training glyphs from memory."
    )
