"""Builds a saved run's task and model again, under the settings of a step or of a test."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from emergent_icl import settings, tasks
from emergent_icl.analysis.probes import Probe
from emergent_icl.data.memo import Memo
from emergent_icl.errors import log, require
from emergent_icl.models.network import Weights
from emergent_icl.runs import identity
from emergent_icl.runs.saved import Saved
from emergent_icl.settings import reading, stages
from emergent_icl.storage import cache, files
from emergent_icl.tasks.forward import Model
from emergent_icl.tasks.task import Task
from emergent_icl.training import configs
from emergent_icl.training.checks import loading, resuming
from emergent_icl.training.devices import Devices, Stores
from emergent_icl.training.evaluation import Scorer

# The data settings that can change without changing what the model's outputs mean.
TEST_SETTINGS = (
    *("shots", "ways", "exemplars", "noise", "context_length", "grouped", "icl_labels"),
    *("length", "pairs", "score_unknown"),
)


class Rebuilder:
    """Shared by a run at all its steps.

    What is built from the package's own code is kept. With any of a user's, which a notebook may
    have changed, it is built again for every call.
    """

    def __init__(self, saved: Saved) -> None:
        self._saved, self._memo = saved, Memo()
        self._place = {"data.path": saved.record["data"]["path"]}
        self._kept = functools.lru_cache(8)(lambda build, values: build(dict(values)))
        self._stores = Stores()
        self._checked_until = weakref.WeakKeyDictionary[Probe, int]()
        cache.cache_compilation()
        if saved.config.recipe in configs.shipped():
            configs.load_plugin(saved.config.recipe)

    def changes(self, path: Any, data: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the data at `path`, which later calls remember, and a call's new settings."""
        saved, data, place = self._saved, dict(data), dict(self._place)
        if path:
            place["data.path"] = str(files.as_path(path))
        if "label" in data:
            place["data.label"] = data.pop("label")
        original = self._built(self._data, settings.changed(saved.config, place))
        identity.require_same_data(saved.record, original.recorded, original.config, saved.path)
        self._place = place
        changes = place | self._checked(data)
        if data and "exemplars" not in data:
            changed = self._built(self._data, settings.changed(saved.config, changes))
            if changed.recorded["fingerprint"] != original.recorded["fingerprint"]:
                log(f"With {', '.join(data)} changed, these are not the run's own items.")
        return changes

    def task(self, changes: Mapping[str, Any], step: int = 0) -> Task:
        """Returns the task that took a step. That of step 0 draws the evaluators."""
        return self._built(
            self._task, settings.changed(stages.config_at(self._saved.config, step), changes)
        )

    def probe(self, weights: Weights, step: int, changes: Mapping[str, Any] | None = None) -> Probe:
        """Returns the model of a step, if its forward pass is still that which the run trained.

        With `changes`, which say where the data is, it is readied for scoring many sequences.
        """
        config = stages.config_at(self._saved.config, step, examining=True)
        probe = self._built(self._probe, config)
        # Only a hook can make the pass depend on the step.
        checked_until = self._checked_until.get(probe, -1)
        if checked_until < (step if config.hooks else 0):
            loading.require_same_forward_pass(
                self._saved, probe.model, weights, step, self._devices
            )
            self._checked_until[probe] = step
        if changes:
            return self._built(self._fast_probe, settings.changed(config, changes))
        return probe

    def _built(self, build: Any, config: ConfigDict) -> Any:
        values = settings.flatten(config)
        if resuming.users_files(config):
            return build(values)
        return self._kept(build, tuple(values.items()))

    def _data(self, values: dict[str, Any]) -> Task:
        return tasks.of(settings.restored(values), self._memo)

    def _task(self, values: dict[str, Any]) -> Task:
        task = self._data(values)
        task.recorded = self._saved.record["data"]
        return task

    def _probe(self, values: dict[str, Any]) -> Probe:
        return Probe(Scorer(Model(self._task(values)), self._devices, self._stores, forms={}))

    def _fast_probe(self, values: dict[str, Any]) -> Probe:
        forms = loading.agreeing_forms(Model(self._task(values)), self._devices)
        return Probe(Scorer(Model(self._task(values)), self._devices, self._stores, forms))

    @functools.cached_property
    def _devices(self) -> Devices:
        return Devices.everything(every_host=False)

    def _checked(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        if not changes:
            return {}
        config: ConfigDict = self._saved.config
        data, read = config.data, reading.conditions(tasks.of(config).reads)
        own = [key for key, setting in settings.SETTINGS.items() if not setting.built_in]
        allowed = [name for name in TEST_SETTINGS if f"data.{name}" in read]
        allowed += [key.removeprefix("data.") for key in own if key.startswith("data.")]
        for name in changes:
            require(name in allowed, f"Cannot change {name}; choose from: {', '.join(allowed)}.")
        require(
            "exemplars" not in changes
            or not (data.separate_exemplars or self._saved.record["data"].get("num_symbols")),
            "Other exemplars would renumber this run's classes or symbols.",
        )
        changed = settings.changed(config, {f"data.{name}": v for name, v in changes.items()})
        found = {f"data.{name}": changed.data[name] for name in changes}
        settings.check_ranges(found)
        most = changed.data.context_length // changed.data.ways
        if "shots" in allowed and "shots" not in changes and 0 < most < data.shots:
            found["data.shots"] = most
            log(f"Using shots={most}, the most that fit in the context.")
        if changes.keys() & {"shots", "ways", "context_length"}:
            found["data.fresh_shots"] = False
        tasks.of(settings.changed(config, found | self._place)).check()
        return found
