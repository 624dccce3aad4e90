"""Paged decode: a few new tokens per request attend to a paged cache."""
