"""The peer: the product's models in PyTorch, tuned for speed. It needs torch, and nothing else."""

from types import SimpleNamespace

Shape = SimpleNamespace  # What `benchmarks.cases.shape` returns, with a case's tuning.
