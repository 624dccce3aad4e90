"""Kernels with one fault each, which the sanitizer must report. The argument names one to run."""

import sys

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core import backends
from pallas_attn.parts.mosaic.launch import ROLE, launch
from pallas_attn.parts.triton.launch import Launch

ROWS = jax.ShapeDtypeStruct((2, 128), jnp.float32)


@triton.jit
def _copy_shifted(source, out, static: tl.constexpr):
    index = tl.arange(0, 256)
    tl.store(out + index, tl.load(source + index + 1))


def read_past_an_argument(x, target):
    return Launch(_copy_shifted, 0, 1, target)(x, ROWS)


def write_past_an_intermediate(x, target):
    def body(x_gmem, outs_gmem, _):
        role = lax.axis_index(ROLE)
        for i, out_gmem in enumerate(outs_gmem):
            out_gmem[role + (i == 1)] = x_gmem[role]

    parts = launch(body, x, outputs=[ROWS] * 3, grid={"x": 1}, num_roles=2, target=target)
    return sum(parts).sum()


def swap_rows_with_no_barrier(x, target):
    def body(x_gmem, out_gmem, rows_smem):
        role = lax.axis_index(ROLE)

        @pl.loop(0, 100)
        def _(turn):
            rows_smem[role] = x_gmem[role] + turn.astype(ROWS.dtype)
            out_gmem[role] = rows_smem[1 - role]

    scratch = plgpu.SMEM(ROWS.shape, ROWS.dtype)
    return launch(body, x, outputs=ROWS, scratch=scratch, grid={"x": 1}, num_roles=2, target=target)


if __name__ == "__main__":
    program = jax.jit(globals()[sys.argv[1]], static_argnums=1)
    program(jnp.ones(ROWS.shape), backends.current_target()).block_until_ready()
