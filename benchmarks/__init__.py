"""Measurements, side by side in one run: `python scripts/run.py benchmarks --help`."""
