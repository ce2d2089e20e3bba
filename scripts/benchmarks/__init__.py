"""The suites that `scripts/benchmark.py` runs."""
