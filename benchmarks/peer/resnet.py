"""The paper's image encoder, with the channels last in memory."""

import torch
from torch import Tensor, nn


def _normed_convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """A bottleneck block. The first of a group has a convolution in its shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int, is_first: bool) -> None:
        super().__init__()
        narrow = outputs // 4
        self.residual = nn.Sequential(
            _normed_convolution(inputs, narrow, 1),
            nn.ReLU(inplace=True),
            _normed_convolution(narrow, narrow, 3, stride),
            nn.ReLU(inplace=True),
            _normed_convolution(narrow, outputs, 1),
        )
        self.shortcut = nn.Identity()
        if is_first:
            self.shortcut = _normed_convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Maps images [B, T, H, W] to [B, T, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inputs = 64
        # Pooling commutes with the ReLU, and leaves it a quarter of the values.
        layers = [_normed_convolution(1, inputs, 7, 2), nn.MaxPool2d(3, 2, 1), nn.ReLU()]
        for channels, stride in zip((16, 32, 32, width), (1, 2, 2, 2)):
            layers.append(Block(inputs, channels, stride, is_first=True))
            layers.append(Block(channels, channels, 1, is_first=False))
            inputs = channels
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        x = images.flatten(0, 1)[..., None].permute(0, 3, 1, 2)
        return self.layers(x).mean((2, 3)).unflatten(0, images.shape[:2])
