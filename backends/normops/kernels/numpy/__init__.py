"""The portable backend."""
