"""The short causal convolution of a hybrid layer."""
