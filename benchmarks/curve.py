"""Plots a run of `paper` beside the published values: python -m benchmarks.curve RUN PNG."""

import pathlib

from absl import app

import emergent_icl
from emergent_icl import plots
from emergent_icl.configs import published


def main(argv: list[str]) -> None:
    if len(argv) != 3:
        raise app.UsageError("Give a run's directory, and a file for the figure.")
    run = emergent_icl.load(argv[1])
    if run.config.data.protocol != "authors":
        raise app.UsageError("The paper's values compare only with data.protocol=authors.")
    steps = run.metrics["step"]
    figure, (axes,) = plots.panels(1, 3, width=3.6, height=3)
    for ax, name in zip(axes, ("icl", "icl_published", "iwl")):
        ax.plot(steps, run.metrics[f"{name}/accuracy"], label="This run", **plots.style(0))
        for marker, (source, by_step) in zip("Ds", published.PAPER_CONFIG.items()):
            known = [step for step in by_step if name in by_step[step]]
            values = [by_step[step][name] for step in known]
            ax.plot(known, values, f"{marker}k", fillstyle="none", label=f"The paper's {source}")
        plots.accuracy_axis(ax, plots.TITLES[name], [] if name == "iwl" else [0.5])
        plots.step_axis(ax, log_over=[*steps, 500_000])
        ax.set_xlim(right=700_000)
    axes[-1].legend(frameon=False, fontsize=9)
    pathlib.Path(argv[2]).write_bytes(plots.render(figure, "png"))


if __name__ == "__main__":
    app.run(main)
