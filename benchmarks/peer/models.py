"""Whole models, which return their loss on a batch, and random batches for them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peer import Shape, cores
from benchmarks.peer.linear import Linear
from benchmarks.peer.resnet import ResNet


class Model(nn.Module):
    """Predicts tokens, or a number from vectors, or the label of the last of some images.

    The images' encoder is kept apart from `loss`, so that either can be compiled alone.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width = shape.width
        if shape.task == "regression":
            self.embed = Linear(shape.dimensions, width)
        else:
            self.embed = nn.Embedding(shape.outputs, width)
        if shape.task == "pairs" and shape.encoder == "resnet":
            self.encoder = ResNet(width)
        elif shape.task == "pairs":
            self.encoder = nn.Sequential(nn.Flatten(2), Linear(shape.image_size**2, width))
        if shape.positions == "learned":
            self.positions = nn.Parameter(0.02 * torch.randn(shape.length, width))
        elif shape.positions == "sinusoidal":
            rates = shape.timescale ** (-2 * torch.arange(width // 2) / width)
            angles = torch.arange(shape.length)[:, None] * rates
            self.positions = torch.cat([angles.sin(), angles.cos()], 1)
        layer = cores.StateSpace if shape.core == "state_space" else cores.Layer
        self.layers = nn.ModuleList(layer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(width)
        self.head = Linear(width, shape.outputs, shape.biases)
        if shape.tied_head:
            self.head.weight = self.embed.weight

    def loss(
        self, tokens: Tensor, targets: Tensor, places: Tensor | None, items: Tensor | None
    ) -> Tensor:
        """With encoded `items`, the tokens are their labels."""
        shape = self.shape
        x = self.embed(tokens)
        if items is not None:
            x = torch.stack([items, x], 2).flatten(1, 2)[:, :-1]
        if shape.positions in ("learned", "sinusoidal"):
            x = x + self.positions
        for layer in self.layers:
            x = layer(x, places if layer is self.layers[-1] else None)
        x = self.norm(x) * (shape.width**-0.5 if shape.tied_head else 1)
        if shape.task == "regression":
            return functional.mse_loss(self.head(x)[..., 0], targets)
        return functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def batch(shape: Shape) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns tokens, targets, the places of the scored tokens unless all are, and any images."""
    count = shape.at_once
    length = shape.length
    targets = torch.randint(shape.outputs, (count, shape.rows))
    if shape.task == "pairs":
        labels = torch.randint(shape.outputs, (count, length // 2 + 1))
        images = torch.rand(*labels.shape, shape.image_size, shape.image_size)
        return labels, targets, torch.full((count, 1), length - 1), images
    places = torch.rand(count, length).argsort()[:, : shape.rows] if shape.rows < length else None
    if shape.task == "regression":
        vectors = torch.randn(count, length, shape.dimensions)
        return vectors, torch.randn(count, shape.rows), places, None
    return torch.randint(shape.outputs, (count, length)), targets, places, None
