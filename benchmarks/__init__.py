"""Times the product beside a plain implementation. Run `python -m benchmarks --help`."""
