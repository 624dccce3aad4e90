"""Sparse decode: each row attends to its own list of tokens. Its kernels are those of `decode`."""
