"""The layers of the transformer and of the state-space core.

Shapes: B sequences, S tokens, R scored rows, D width, H heads, K width of a head.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peer import Shape
from benchmarks.peer.linear import Linear

_STATES = 16
_KERNEL = 4
_CHUNK = 32


def scored(x: Tensor, places: Tensor | None) -> Tensor:
    """Takes the rows [B, R] of [B, S, any], or all of them."""
    return x if places is None else x.take_along_dim(places[..., None], 1)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width = shape.width
        self.norm = nn.LayerNorm(width)
        self.project = Linear(width, 3 * width, shape.biases)
        self.output = Linear(width, width, shape.biases)
        if shape.positions == "relative":
            self.distances = nn.Parameter(
                0.02 * torch.randn(shape.heads, width // shape.heads, shape.length)
            )
        if shape.positions == "rotary":
            rates = 1e4 ** -torch.linspace(0, 1, width // shape.heads // 2)
            angles = torch.arange(shape.length)[:, None] * rates
            self.sin = angles.sin()
            self.cos = angles.cos()
        if not shape.attention_only:
            self.mlp = nn.Sequential(
                nn.LayerNorm(width),
                Linear(width, 4 * width, shape.biases),
                Gelu(),
                Linear(4 * width, width, shape.biases),
            )

    def forward(self, x: Tensor, places: Tensor | None) -> Tensor:
        shape = self.shape
        parts = self.project(self.norm(x)).unflatten(2, (3, shape.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        if shape.positions == "rotary":
            query, key = self.rotate(query), self.rotate(key)
        if places is not None and shape.task == "pairs":  # Only the last token is scored.
            x = x[:, -1:]
            mixed = self.attend(query[:, :, -1:], key, value)
            places = None
        elif shape.flash:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            bands = query.split(shape.band, 2)
            ends = range(shape.band, shape.length + shape.band, shape.band)
            mixed = torch.cat(
                [self.attend(q, key[:, :, :e], value[:, :, :e]) for q, e in zip(bands, ends)], 2
            )
        attended = self.output(scored(mixed.transpose(1, 2).flatten(2), places))
        x = scored(x, places) + functional.dropout(attended, shape.dropout)
        return x if shape.attention_only else x + functional.dropout(self.mlp(x), shape.dropout)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The last few queries see all the keys given, so that most masked scores are skipped."""
        rows = query.shape[2]
        length = key.shape[2]
        query = query * key.shape[3] ** -0.5
        scores = query @ key.mT
        if self.shape.positions == "relative":
            table = functional.pad(self.distances[..., -length:], (1, 0))
            by_distance = torch.einsum("bhrk,hks->bhrs", query, table)
            scores = scores + by_distance.flatten(2)[..., rows:].view_as(scores)
        later = torch.arange(length) > torch.arange(length - rows, length)[:, None]
        return scores.masked_fill(later, -1e30).softmax(3) @ value

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 3)
        turned = first * self.cos - second * self.sin, first * self.sin + second * self.cos
        return torch.cat(turned, 3)


class Gelu(nn.Module):
    """The tanh GELU, through a sigmoid, which is the faster to compute."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.5957691216 * (x + 0.044715 * x**3))


class StateSpace(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        inner = 2 * shape.width
        self.sizes = [inner, _STATES, _STATES]
        self.norm = nn.LayerNorm(shape.width)
        self.gated_norm = nn.RMSNorm(inner)
        self.project = Linear(shape.width, sum(self.sizes) + inner + shape.heads, False)
        self.kernel = nn.Parameter(torch.rand(_KERNEL, sum(self.sizes)) - 0.5)
        self.bias = nn.Parameter(torch.zeros(sum(self.sizes)))
        self.step_offset = nn.Parameter(torch.full([shape.heads], -4.0))
        self.log_rate = nn.Parameter(torch.ones(shape.heads))
        self.skip = nn.Parameter(torch.ones(shape.heads, 1))
        self.output = Linear(inner, shape.width, False)

    def forward(self, x: Tensor, places: Tensor | None) -> Tensor:
        sizes = [sum(self.sizes), self.sizes[0], self.heads]
        mixed, gate, step = self.project(self.norm(x)).split(sizes, 2)
        padded = functional.pad(mixed, (0, 0, _KERNEL - 1, 0))
        shifted = (self.kernel[i] * padded[:, i : i + x.shape[1]] for i in range(_KERNEL))
        values, write, read = functional.silu(sum(shifted, self.bias)).split(self.sizes, 2)
        values = values.unflatten(2, (self.heads, -1))
        step = functional.softplus(step + self.step_offset)
        y = scan(-self.log_rate.exp() * step, write, read, step[..., None] * values)
        y = (y + self.skip * values).flatten(2) * functional.silu(gate)
        return scored(x + self.output(self.gated_norm(y)), places)


def scan(log_decay: Tensor, write: Tensor, read: Tensor, x: Tensor) -> Tensor:
    """Mamba-2's scan, with all its chunks in one batch: [B, H, chunks, tokens, any]."""
    total = log_decay.mT.unflatten(2, (-1, _CHUNK)).cumsum(3)[..., None]
    write, read = (part.unflatten(1, (-1, _CHUNK))[:, None] for part in (write, read))
    x = x.transpose(1, 2).unflatten(2, (-1, _CHUNK))
    later = torch.arange(_CHUNK) > torch.arange(_CHUNK)[:, None]
    y = ((total - total.mT).masked_fill(later, -1e30).exp() * (read @ write.mT)) @ x
    added = (write * (total[..., -1:, :] - total).exp()).mT @ x
    states = [torch.zeros_like(added[:, :, 0])]
    for chunk in range(x.shape[2] - 1):
        states.append(total[:, :, chunk, -1:].exp() * states[-1] + added[:, :, chunk])
    y = y + (read * total.exp()) @ torch.stack(states, 2)
    return y.flatten(2, 3).transpose(1, 2)
