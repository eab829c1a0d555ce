"""Settings, and the cases that they stand for."""
