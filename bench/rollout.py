"""Times a rollout's step on a Llama-3-8B-shaped model, and the allocator's work beside it."""

import concurrent.futures
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench import checking, model, tables
from bench.model import PAGE_SIZE
from bench.sharing import shared_table
from examples import llama

# Prompts, samples of each, a prompt's tokens, and those that each sample has written.
Batch = tuple[int, int, int, int]
BATCHES: list[Batch] = [(16, 16, 4096, 256), (16, 32, 4096, 256)]
SMALL_BATCHES: list[Batch] = [(2, 2, 32, 16)]

_TABLE_PROMPTS = 32  # A table is so many prompts wide.
_CALLS = 32  # Of the allocator, in one program.


def _inputs(batch: Batch) -> tuple[tuple[jax.Array, ...], int]:
    """Returns a step's table, tokens and lengths, and the pages in use."""
    prompts, samples, prefix, own = batch
    size = prompts * samples
    pages = prefix // PAGE_SIZE
    own_pages = np.full(size, own // PAGE_SIZE)
    table = shared_table(prompts, samples, pages, own_pages, width=pages * _TABLE_PROMPTS)
    inputs = table, jnp.arange(size), jnp.full(size, prefix + own)
    return inputs, int(prompts * pages + own_pages.sum())


def _lower_step(config: llama.Config, batch: Batch, *, shares: bool) -> Any:
    inputs, num_pages = _inputs(batch)
    weights = jax.eval_shape(lambda: model.random_weights(config, "scan"))
    cache = jax.eval_shape(lambda: model.random_cache(config, num_pages))
    step = functools.partial(llama.step, config, shares_prefixes=shares)
    return jax.jit(step, donate_argnums=1).lower(weights, cache, *inputs)


def _allocator_ms(batch: Batch, repeats: int) -> float:
    """Times one step's `release` and `reserve`. An eighth of the rows end, and the others grow."""
    prompts, samples, prefix, own = batch
    size = prompts * samples
    rows = jnp.arange(size)
    _, num_pages = _inputs(batch)
    width = prefix // PAGE_SIZE * _TABLE_PROMPTS

    @jax.jit(donate_argnums=0)
    def steps(pages: pa.PageAllocator) -> tuple[pa.PageAllocator, jax.Array]:
        def step(pages: pa.PageAllocator, i: jax.Array) -> tuple[pa.PageAllocator, jax.Array]:
            return pages.release((rows + i) % 8 == 0).reserve(jnp.full(size, own - 7 + i % 8))

        return jax.lax.scan(step, pages, jnp.arange(_CALLS))

    pages = pa.PageAllocator.empty(num_pages, PAGE_SIZE, size, width)
    ok = jnp.zeros(())

    def replay(times: int) -> None:
        nonlocal pages, ok
        for _ in range(times):
            pages, ok = steps(pages)
        ok.block_until_ready()

    total = model.milliseconds(replay, repeats)
    if not ok.all() or pages.num_free != num_pages - size * own // PAGE_SIZE:
        raise SystemExit("The allocator lost pages.")
    return round(total / _CALLS, 3)


def measure(config: llama.Config, batches: Sequence[Batch], repeats: int) -> list[Any]:
    """Returns a row for each batch."""
    runs = [(batch, shares) for batch in batches for shares in (False, True)]
    lowered = [_lower_step(config, batch, shares=shares) for batch, shares in runs]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = dict(zip(runs, pool.map(lambda x: x.compile(), lowered), strict=True))
    weights = model.random_weights(config, "scan")

    def row(batch: Batch) -> dict[str, Any]:
        inputs, num_pages = _inputs(batch)
        plain = model.Steps(
            programs[batch, False], weights, model.random_cache(config, num_pages), inputs
        )
        times = {"unshared": model.milliseconds(plain.queued, repeats)}
        shared = model.Steps(programs[batch, True], weights, plain.cache, inputs)
        if fault := checking.fault([shared.logits], plain.logits, model.TOLERANCE):
            raise SystemExit(f"Sharing {fault}.")
        times["shared"] = model.milliseconds(shared.queued, repeats)
        return {"batch": batch, "ms": times | {"allocator": _allocator_ms(batch, repeats)}}

    return list(map(row, batches))


def render(results: dict[str, Any]) -> str:
    """Returns the table."""

    def cells(row: dict[str, Any]) -> dict[str, str]:
        prompts, samples, prefix, own = row["batch"]
        unshared, shared, allocator = row["ms"].values()
        return {
            "batch": f"{prompts} prompts of {prefix}, each with {samples} samples of {own}",
            "unshared": f"{unshared:.1f}",
            "shared": f"{shared:.1f}",
            "speed-up": f"{unshared / shared:.2f}x",
            "release and reserve": f"{allocator:.3f} ({allocator / shared:.1%})",
        }

    return f"{model.heading(results)}\n\n{tables.table(list(map(cells, results['rows'])))}\n"


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""

    def rows(on_gpu: bool) -> list[Any]:
        sizes = (model.LLAMA3_8B, BATCHES) if on_gpu else (model.SMALL, SMALL_BATCHES)
        return measure(*sizes, repeats=5)

    model.command_line("rollout", __doc__, argv, rows, render)


if __name__ == "__main__":
    main()
