"""The shipped configs and sweeps."""
