"""One set of weights, on sequences of your choice: its answers, and how it comes by them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import haiku as hk
import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from emergent_icl import plots
from emergent_icl.analysis import causes, mechanism, probes
from emergent_icl.analysis.heads import Head, ablation, layers, patterns
from emergent_icl.analysis.probes import Choice
from emergent_icl.analysis.rebuilding import Rebuilder
from emergent_icl.errors import require
from emergent_icl.models.layers import Mode
from emergent_icl.models.network import Weights
from emergent_icl.tasks import draws
from emergent_icl.tasks.batch import Batch
from emergent_icl.tasks.hooks import Hooks
from emergent_icl.tasks.shown import Shown

TYPICAL = 256  # Sequences behind a head's scores and its mean output.


class Snapshot:
    """The part of `Run` that needs neither its other steps nor its evaluators."""

    config: ConfigDict
    step: int
    _weights: Weights
    _rebuilder: Rebuilder

    @property
    def params(self) -> hk.Params:
        """The parameters as NumPy arrays, by module and name."""
        return self._weights.params

    def loss(self, params: hk.Params, samples: Any, hooks: Hooks | None = None) -> jax.Array:
        """Returns the loss in evaluation mode, as a JAX scalar with derivatives of any order."""
        self._require_like_ours(params)
        batch = self._asked(samples, None)
        model = self._rebuilder.probe(self._weights, self.step).model
        weights, mode = Weights(params, self._weights.norms), Mode()
        (total, count), _ = model.loss(weights, batch, self.step, mode, hooks)
        return total.sum() / count.sum()

    def predict(
        self, context_images: Sequence[Any], context_labels: Sequence[Hashable], query: Any
    ) -> dict[Any, float]:
        """Returns the probability of each of the context's label names, given that it is one."""
        prompt = self.prompt(context_images, context_labels, query)
        return prompt.answer(self.logits(prompt))

    def next_token(self, prompt: Any, *, hooks: Hooks | None = None) -> pd.Series:
        """Returns each token's probability of following a text, or a list of token numbers."""
        shown = self._shown((prompt,))
        return shown.answer(self.logits(shown, hooks=hooks))

    def prompt(
        self, context_images: Sequence[Any], context_labels: Sequence[Hashable], query: Any
    ) -> Any:
        """Returns what `predict` shows the model."""
        return self._shown((context_images, context_labels, query))

    def sample(self, sequences: str = "", count: int = 4, path: Any = "", **data: Any) -> Shown:
        """Returns the first sequences of an evaluator, or of `train` under this step's stage.

        Other arguments are as in `Run.evaluate`.
        """
        step = self.step if sequences == "train" else 0
        task = self._rebuilder.task(self._rebuilder.changes(path, data), step)
        return draws.shown(task, sequences or task.usual[0], count)

    def logits(self, *sequences: Any, hooks: Hooks | None = None) -> np.ndarray:
        """Returns the outputs: for pairs, [sequence, label]. Arguments as in `activations`."""
        return self._collect(sequences, Choice(("logits",)), hooks)["logits"]

    def activations(
        self, *sequences: Any, names: Iterable[str] = (), hooks: Hooks | None = None
    ) -> dict[str, np.ndarray]:
        """Returns the activations that docs/analysis.md lists, or `names`, by sequence.

        It takes `Samples`, the one argument of `next_token`, or the three of `predict`, which stand
        for the first sequence of their prompt.
        """
        chosen = (names,) if isinstance(names, str) else tuple(names)
        return self._collect(sequences, Choice(chosen), hooks)

    def attention(self, *sequences: Any, hooks: Hooks | None = None) -> np.ndarray:
        """Returns [sequence, layer, head, from token, to token]. Arguments as in `activations`."""
        return self._attention(*sequences, hooks=hooks)[0]

    def ablation(self, heads: Iterable[Head], typical: Shown, hooks: Hooks | None = None) -> Hooks:
        """Returns hooks that replace heads' outputs, at each token, by their means on `typical`."""
        return ablation(heads, self._by_layer((typical,), "heads", hooks))

    def head_scores(
        self, sequences: Shown | None = None, hooks: Hooks | None = None
    ) -> pd.DataFrame:
        """Returns each head's previous-token and induction score, by default on `icl`."""
        shown = self._typical(sequences)
        attention, numbers = self._attention(shown, hooks=hooks)
        return mechanism.table(shown.head_scores(attention), numbers)

    def patch(
        self,
        source: Any,
        target: Any,
        activation: str = "heads",
        by: Sequence[str] = ("layer", "head"),
        metric: causes.Metric | None = None,
    ) -> pd.DataFrame:
        """Runs `target` with one part of an activation at a time taken from `source`.

        Args:
          activation: What follows `layerN/` in the activations' names, or `tokens` or `final`.
          by: What a part is: some of `layer`, `head` and `token`.
          metric: A function of `logits`. By default, the loss on the source's right answers.
        """
        batches = [self._asked(one, metric) for one in (source, target)]
        shapes = [jax.tree.map(np.shape, batch) for batch in batches]
        require(shapes[0] == shapes[1], "The source and the target must have the same shapes.")
        whole = activation in ("tokens", "final")
        choice = Choice((activation,)) if whole else Choice(suffix=f"/{activation}")
        kept = self._collect((source,), choice, None)
        require(kept, f"patch takes tokens, final, or what follows layerN/, not {activation!r}.")
        probe = self._rebuilder.probe(self._weights, self.step)
        first, second = probe.scorer.encoded(self._weights, batches, kept)
        axes = (by,) if isinstance(by, str) else by
        return causes.patch(
            probe.model, self._weights, self.step, kept, first, second, axes, metric
        )

    def attribute(self, samples: Any, metric: causes.Metric | None = None) -> pd.DataFrame:
        """Returns what each head and MLP adds directly to the right logit, or a linear metric."""
        probe = self._rebuilder.probe(self._weights, self.step)
        (batch,) = probe.scorer.encoded(self._weights, [self._asked(samples, metric)], ())
        return causes.attribute(probe.model, self._weights, self.step, batch, metric)

    def plot_attention(
        self, *sequences: Any, row: int = 0, token: int = -1, heads: Iterable[Head] | None = None
    ) -> plots.Figure:
        """Shows where a token of sequence `row` looks: by default the query, in every head."""
        attention, numbers = self._attention(*sequences)
        count, length = len(attention), attention.shape[-1]
        require(-count <= row < count, f"row={row} must be from {-count} to {count - 1}.")
        require(-length <= token < length, f"token={token} must be from {-length} to {length - 1}.")
        chosen = patterns(attention[row], numbers, heads)
        return self._shown(sequences).plot_attention(chosen, row % count, token)

    def _require_like_ours(self, params: hk.Params) -> None:
        require(
            jax.tree.map(np.shape, params) == jax.tree.map(np.shape, self.params),
            "The parameters must have the names and shapes of run.params.",
        )

    def _typical(self, given: Any) -> Shown:
        if given is not None:
            return self._shown((given,))
        changes = self._rebuilder.changes("", {})
        model = self._rebuilder.probe(self._weights, self.step, changes).model
        return self.sample(count=probes.at_most(TYPICAL, model.layout.activations["tokens"][0]))

    def _shown(self, arguments: tuple[Any, ...]) -> Shown:
        return self._rebuilder.task({}, self.step).prompt(*arguments)

    def _asked(self, given: Any, metric: causes.Metric | None) -> Batch:
        shown = self._shown((given,))
        if not metric:
            shown.require_targets()
        return shown.batch

    def _collect(
        self, arguments: tuple[Any, ...], choice: Choice, hooks: Hooks | None
    ) -> dict[str, np.ndarray]:
        batch: Batch = self._shown(arguments).batch
        if len(arguments) > 1:  # A prompt in parts stands for its first sequence.
            batch = batch.rows(slice(1))
        probe = self._rebuilder.probe(self._weights, self.step)
        return probe(self._weights, self.step, batch, choice, hooks)

    def _attention(
        self, *arguments: Any, hooks: Hooks | None = None
    ) -> tuple[np.ndarray, list[int]]:
        found = self._by_layer(arguments, "attention", hooks)
        return np.stack(list(found.values()), axis=1), layers(found)

    def _by_layer(
        self, arguments: tuple[Any, ...], kind: str, hooks: Hooks | None
    ) -> dict[str, np.ndarray]:
        found = self._collect(arguments, Choice(suffix=f"/{kind}"), hooks)
        core = self.config.model.core
        require(found, f"This run's core is {core}, which has no attention heads.")
        return found
