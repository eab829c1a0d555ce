"""What changed between two runs, or between two revisions in one run."""
