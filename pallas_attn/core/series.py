"""Power series, for where a GPU's own functions are too rough. The highest power comes first."""

import functools
import math
from typing import Any

import jax

EXP = tuple(1 / math.factorial(n) for n in range(5, -1, -1))  # For |x| < 1/8.
ATANH = tuple(2 / n for n in range(15, 0, -2))  # 2 atanh(z) / z in z^2, for |z| <= 1/3.

# tanh(y) / y in y^2: the minimax fit for |y| < 1/2, where it errs by under 2^-25.
TANH = (0.0172414861, -0.0530454920, 0.1332587893, -0.3333314390, 1.0)


def evaluate(coefficients: tuple[Any, ...], x: jax.Array) -> jax.Array:
    """Returns a series' value by Horner's rule."""
    return functools.reduce(lambda total, c: total * x + c, coefficients)
