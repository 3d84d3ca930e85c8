"""Faster forms of the models' operations, for XLA's CPU back end.

None of these defines a model. Each stands in for a plain function, and only while the two agree:
`originals.py` notices an edit, and `training/checks/shortcuts.py` compares their numbers for every
run. Their gradients are written by hand, which rules out `jax.jvp`.
"""

from emergent_icl.models import blocks, ops, positions, resnet, transformer
from emergent_icl.models.cpu import attention, batch_norm, convolution, dropout, layers, stem

FORMS: ops.Forms = {
    ops.matmul: layers.matmul,
    ops.multiply: layers.multiply,
    ops.standardize: layers.standardize,
    ops.dropout_mask: dropout.dropout_mask,
    ops.unembed: layers.unembed,
    ops.cross_entropy: layers.cross_entropy,
    ops.convolve: convolution.convolve,
    ops.channel_moments: batch_norm.channel_moments,
    ops.scale_and_shift: batch_norm.scale_and_shift,
    resnet.stem: stem.stem,
    transformer.attention: attention.attention,
    transformer.attend_to_tokens: attention.attend_to_tokens,
    blocks.attend_in_blocks: attention.attend_in_blocks,
    positions.relative_scores: attention.relative_scores,
}
