"""The training step, evaluation, run directories, experiments and sweeps."""
