"""A run's folder. docs/results.md describes its files."""

from normbench.store.reader import CHECKS, REPORT, RESULTS, SAMPLES, Run, load

__all__ = ["CHECKS", "REPORT", "RESULTS", "SAMPLES", "Run", "load"]
