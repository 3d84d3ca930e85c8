"""Refuses optimiser settings that cannot work, or that would do nothing."""

import math

from ml_collections import ConfigDict

from emergent_icl.errors import require
from emergent_icl.settings import stages
from emergent_icl.settings.catalog.model import MODULES
from emergent_icl.tasks.forward import Layout
from emergent_icl.training import schedules


def check_values(config: ConfigDict) -> None:
    """Raises UserError if a stage's rate, betas or module rates are malformed."""
    options = config.optimizer
    require(options.learning_rate, "optimizer.learning_rate=0.0 must be above 0.")
    are_numbers = all(isinstance(beta, int | float) for beta in options.betas)
    require(
        len(options.betas) in (0, 2) and are_numbers,
        f"optimizer.betas={options.betas} must be two numbers.",
    )
    for pair in options.module_rates:
        is_pair = isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], int | float)
        require(
            is_pair and pair[0] in MODULES and 0 < pair[1] < math.inf,
            f"optimizer.module_rates={options.module_rates} must hold (module, factor) pairs with "
            f"factors above 0, such as ((labels, 0.1),). The modules are: {', '.join(MODULES)}.",
        )


def check_end(config: ConfigDict, end: int) -> None:
    """Raises UserError if a stage goes on to step `end`, after its schedule has reached 0."""
    options = config.optimizer
    require(
        options.schedule not in schedules.DECAYING or end <= options.decay_steps,
        f"The rate is 0 after optimizer.decay_steps={options.decay_steps}, so nothing would be "
        f"learned from there to step {end}. For a new run, raise decay_steps too. To extend one, "
        f"set stages=(({options.decay_steps}, optimizer.decay_steps, {end}),).",
    )


def check_rated_modules_train(runs: list[ConfigDict]) -> None:
    """Raises UserError if a module is frozen in every stage of these runs that gives it a rate."""
    rated = set()
    rated_and_trained = set()
    for config in runs:
        for stage in stages.configs(config).values():
            modules = {module for module, _ in stage.optimizer.module_rates}
            rated |= modules
            rated_and_trained |= modules - set(stage.optimizer.frozen)
    idle = ", ".join(sorted(rated - rated_and_trained))
    require(
        not idle,
        f"optimizer.module_rates does nothing for {idle}, which optimizer.frozen never lets "
        "train. Leave it out of one of them.",
    )


def check_modules(config: ConfigDict, layout: Layout) -> None:
    """Raises UserError if a stage freezes, rates or decays modules that do not suit the model."""
    options = config.optimizer
    present = set(layout.modules.values())
    trained = present - set(options.frozen)
    listed = ", ".join(module for module in MODULES if module in present)
    require(
        set(options.frozen) <= present and trained,
        f"optimizer.frozen={options.frozen} must name some, but not all, of: {listed}.",
    )
    rated = [module for module, _ in options.module_rates]
    require(
        set(rated) <= present and len(set(rated)) == len(rated),
        f"optimizer.module_rates={options.module_rates} must name different ones of: {listed}.",
    )
    with_matrices = {
        layout.modules[f"{path}/{name}"]
        for path, parameters in layout.shapes.params.items()
        for name, parameter in parameters.items()
        if parameter.ndim > 1
    }
    require(
        not options.weight_decay or with_matrices & trained & set(options.decay_modules),
        f"optimizer.decay_modules={options.decay_modules} has no trained matrix in this model, so "
        f"nothing would decay. Its modules are: {listed}.",
    )
