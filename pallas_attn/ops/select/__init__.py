"""Selecting the tokens of sparse attention: index scores, and an exact top-k."""
