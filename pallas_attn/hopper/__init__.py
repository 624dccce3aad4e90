"""Building blocks of the Mosaic GPU kernels for Hopper.

Import these only once `backends.obstacle` has passed: they need JAX 0.11.2.
"""
