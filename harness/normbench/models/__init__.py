"""Starts from a real model: its norms, their accuracy on its activations, and their time in it."""
