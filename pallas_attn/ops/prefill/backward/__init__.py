"""The backward pass of `prefill`."""
