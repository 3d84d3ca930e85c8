"""Submits `train` and `sweep` to Cloud TPU slices."""
