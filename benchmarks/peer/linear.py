"""A linear layer that can use oneDNN."""

from typing import Any

import torch
from torch import Tensor, nn


class Product(torch.autograd.Function):
    """A linear map by oneDNN, which on an AMD processor is over twice as fast as torch's MKL."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        context.biased = bias is not None
        return _inner(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        x, weight = context.saved_tensors
        if x.shape[1] <= gradient.shape[1]:  # The first operand is copied.
            of_weight = _inner(x.T, gradient.T).T
        else:
            of_weight = _inner(gradient.T, x.T)
        return _inner(gradient, weight.T), of_weight, gradient.sum(0) if context.biased else None


def _by_onednn(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, y, bias, "none", [], "")


# The compiler would take it for an operation of inference, unless it has a name of its own.
torch.library.define("peer::inner", "(Tensor x, Tensor y, Tensor? bias=None) -> Tensor")
torch.library.impl("peer::inner", "cpu", _by_onednn)
torch.library.register_fake("peer::inner", lambda x, y, bias=None: x.new_empty(len(x), len(y)))
_inner = torch.ops.peer.inner.default


class Linear(nn.Linear):
    by_onednn = True

    def forward(self, x: Tensor) -> Tensor:
        if not self.by_onednn or min(self.weight.shape) < 16:
            return super().forward(x)
        return Product.apply(x.flatten(0, 1), self.weight, self.bias).unflatten(0, x.shape[:2])
