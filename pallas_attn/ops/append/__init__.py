"""Writing new tokens into a paged cache."""
