"""Scores attention heads for the two steps of the circuit behind in-context learning.

Item i is token 2i, its label is token 2i + 1, and the query is the last token.
Shapes: N sequences, L layers, H heads, S tokens, T items.
"""

import numpy as np

from emergent_icl.errors import require
from emergent_icl.tasks.shown import previous_token


def score(attention: np.ndarray, classes: np.ndarray) -> dict[str, np.ndarray]:
    """Scores each head as a previous-token head and as an induction head.

    A previous-token head copies each item into its label's token. An induction head then attends
    from the query to the labels of the query's class. Its score is that attention, less the
    attention to as many other labels. So a head that attends to all labels alike scores 0, and one
    that attends only to the right labels scores 1.

    Args:
      attention: [N, L, H, S from, S to].
      classes: The class of each item, with the query last, [N, T].

    Returns:
      The `previous_token` and `induction` scores, each [L, H].
    """
    length = attention.shape[-1]
    require(length > classes.shape[1], "These scores need labels as separate tokens.")
    is_match = classes[:, :-1] == classes[:, -1:]
    usable = is_match.any(1) & ~is_match.all(1)
    require(usable.any(), "Induction needs contexts that hold the query's class and another.")
    is_match = is_match[usable]
    query_to_labels = attention[usable][..., -1, 1::2]
    matches = is_match.sum(1, keepdims=True)
    others = (~is_match).sum(1, keepdims=True)
    weights = np.where(is_match, 1, -matches / others)
    is_label = np.arange(length) % 2
    return {
        "previous_token": previous_token(attention, is_label),
        "induction": np.einsum("nlht,nt->lh", query_to_labels, weights) / len(is_match),
    }
