"""What a run finds, and pure functions that sum it up."""
