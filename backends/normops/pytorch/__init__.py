"""Calls on torch tensors: autograd, operators for graphs, and what the modules run."""
