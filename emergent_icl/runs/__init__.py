"""Runs on disk: the directory, checkpoints, exported weights and the recorder."""
