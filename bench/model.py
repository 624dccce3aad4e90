"""Times a whole decode step of a Llama-3-8B-shaped model, with our attention and with its peers."""

import argparse
import concurrent.futures
import dataclasses
import functools
import itertools
import os
import pathlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_attn as pa
from bench import checking, clocks, floors, machine, tables
from bench.attention import cudnn_paged, shuffled_table
from examples import llama
from examples.layers import Shapes, Weights

LLAMA3_8B = llama.Config(128256, 4096, 14336, 32, 32, 8, rope_theta=5e5, tie_word_embeddings=False)
BATCHES = {
    "1 x 1024": [1024],
    "16 x 2048": [2048] * 16,
    "64 x 4096": [4096] * 64,
    "32768 + 63 x 1024": [32768] + [1024] * 63,
}
SMALL, SMALL_BATCHES = llama.Config(256, 128, 256, 2, 2, 1), {"100 + 3 x 40": [100, 40, 40, 40]}
LAYERS = ("unrolled", "scan")

_CUDNN = "cuDNN paged"  # Its failure is reported, and any other stops the benchmark.
PAGE_SIZE = 16
_VALUE_GAIN = 16  # An average of many values is small. This keeps it visible in the logits.
_FLOOR_BYTES = 2**30  # Of the array whose read gives the bandwidth.
TOLERANCE = 0.05  # Relative L2 error of a request's logits, after every layer has rounded.


def gathered(table: jax.Array, lens: jax.Array) -> llama.Attend:
    """JAX's own attention, on gathered pages. It pads every request to the longest."""

    def attend(q: jax.Array, cache: Any, layer: jax.Array | int) -> jax.Array:
        k, v = (lax.collapse(pool[layer, table], 1, 3) for pool in (cache.k, cache.v))
        return jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=lens)[:, 0]

    return attend


def in_cudnn(table: jax.Array, lens: jax.Array) -> llama.Attend:
    """cuDNN's paged attention. It sees all layers as one pool, so that none is copied."""

    def attend(q: jax.Array, cache: Any, layer: jax.Array | int) -> jax.Array:
        k, v = (lax.collapse(pool, 0, 2) for pool in (cache.k, cache.v))
        pages = table + layer * cache.num_pages
        return cudnn_paged(q[:, None], k, v, pages, jnp.ones_like(lens), lens)[:, 0]

    return attend


ATTENTION: dict[str, Callable[[jax.Array, jax.Array], llama.Attend | None]] = {
    "ours": lambda table, lens: None,
    _CUDNN: in_cudnn,
    "XLA gather": gathered,
}


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _normal(seed: int, count: int, shape: tuple[int, ...], gain: float) -> jax.Array:
    """Draws `count` arrays one at a time, so that nothing but the result is large."""
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), count)
    return lax.map(lambda key: (gain * jax.random.normal(key, shape)).astype(jnp.bfloat16), keys)


def random_weights(config: llama.Config, layers: str) -> Weights:
    """Draws the same weights on the device, as a list of layers or stacked."""
    seeds, count = itertools.count(2), config.num_hidden_layers

    def draw(shapes: Shapes, count: int, split: Callable[[jax.Array], Any]) -> Weights:
        def one(shape: tuple[int, ...]) -> jax.Array:
            if len(shape) == 1:
                return jnp.ones((count, *shape), jnp.bfloat16)
            return _normal(next(seeds), count, shape, shape[1] ** -0.5)

        return {name: split(one(shape)) for name, shape in shapes.items()}

    outer = draw(config.outer_shapes, 1, lambda x: x[0])
    if layers == "scan":
        return outer | {"layers": draw(config.layer_shapes, count, lambda x: x)}
    apart = draw(config.layer_shapes, count, jnp.unstack)
    return outer | {"layers": [{name: x[i] for name, x in apart.items()} for i in range(count)]}


def random_cache(config: llama.Config, num_pages: int) -> pa.PagedKVCache:
    """Draws a cache for all layers."""
    shape = num_pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim
    count = config.num_hidden_layers
    return pa.PagedKVCache(_normal(0, count, shape, 1), _normal(1, count, shape, _VALUE_GAIN))


@dataclasses.dataclass(frozen=True)
class _Run:
    batch: str
    layers: str
    attention: str


def _columns(layers: str) -> list[str]:
    """The peers get the faster way through the layers."""
    if layers == "scan":
        return ["ours"]
    return [x for x in ATTENTION if x != _CUDNN or jax.default_backend() == "gpu"]


class Steps:
    """Runs one program again and again, on the cache that it last returned."""

    def __init__(self, program: Any, weights: Weights, cache: Any, inputs: Any) -> None:
        self._step = lambda cache: program(weights, cache, *inputs)
        self.logits, self.cache = self._step(cache)

    def queued(self, times: int) -> None:
        """Queues so many steps, and waits for the last."""
        for _ in range(times):
            self.logits, self.cache = self._step(self.cache)
        self.logits.block_until_ready()

    def awaited(self, times: int) -> None:
        """Waits for each of so many steps."""
        for _ in range(times):
            self.queued(1)


def milliseconds(replay: Callable[[int], Any], repeats: int) -> float:
    """Returns the median time of a replay."""
    (times,) = clocks.replay_times({"a column": replay}, repeats).values()
    return round(statistics.median(times) / 1e3, 2)


def _bytes_per_ms(repeats: int) -> float:
    """Measures how fast the card reads."""
    floor = floors.read(_FLOOR_BYTES if jax.default_backend() == "gpu" else 2**22)
    words = cast(Any, floor.prepare)(None)
    read = jax.jit(floor.run)

    def replay(times: int) -> None:
        jax.block_until_ready([read(words) for _ in range(10 * times)])

    return 10 * words.nbytes / milliseconds(replay, repeats)


def _least_bytes(config: llama.Config, weights: Weights, lens: list[int]) -> int:
    """Counts the weights that a step multiplies by, and the live keys and values."""
    unread = 0 if config.tie_word_embeddings else weights["embed"].nbytes
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return sum(x.nbytes for x in jax.tree.leaves(weights)) - unread + sum(lens) * token_bytes


def _compile(lowered: dict[_Run, Any]) -> dict[_Run, Any]:
    """Returns each program, or why cuDNN refused."""

    def one(run: _Run) -> Any:
        may_refuse = Exception if run.attention == _CUDNN else ()
        try:
            return lowered[run].compile()
        except may_refuse as error:
            return checking.refusal(error)

    # Ours go first and alone, so that XLA tunes the matmuls, which all share, on a quiet GPU.
    programs = {run: one(run) for run in lowered if run.attention == "ours"}
    others = [run for run in lowered if run not in programs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return programs | dict(zip(others, pool.map(one, others), strict=True))


def _time_columns(
    programs: dict[str, Any], weights: Weights, cache: Any, inputs: Any, want: Any, repeats: int
) -> tuple[dict[str, Any], jax.Array]:
    """Returns a row's times, and the logits that all gave. With no `want`, those are ours."""
    times, not_run = {}, {}
    for attention, program in programs.items():
        if isinstance(program, str):
            not_run[attention] = program
            continue
        steps = Steps(program, weights, cache, inputs)
        want = steps.logits if want is None else want
        fault = checking.fault([steps.logits], want, TOLERANCE)
        if fault and attention != _CUDNN:
            raise SystemExit(f"{attention} {fault}.")
        if fault:
            not_run[attention] = fault
        else:
            is_slow = attention == "XLA gather"
            times[attention] = milliseconds(steps.queued, 1 if is_slow else repeats)
        if attention == "ours":
            times["ours, awaited"] = milliseconds(steps.awaited, repeats)
        cache = steps.cache
    return {"ms": times, "not_run": not_run}, want


def _memory(program: Any, cache: pa.PagedKVCache) -> dict[str, int]:
    analysis = program.memory_analysis()
    return {
        "cache": 2 * cache.k.nbytes,
        "reused": analysis.alias_size_in_bytes,
        "temporary": analysis.temp_size_in_bytes,
    }


def measure(config: llama.Config, batches: dict[str, list[int]], repeats: int) -> list[Any]:
    """Returns a row for each batch and way through the layers."""
    pages = {name: -(-np.array(lens) // PAGE_SIZE) for name, lens in batches.items()}
    inputs = {
        name: (shuffled_table(pages[name]), jnp.arange(len(lens)), jnp.array(lens))
        for name, lens in batches.items()
    }

    def make_cache(batch: str) -> pa.PagedKVCache:
        return random_cache(config, int(pages[batch].sum()))

    def lower(run: _Run) -> Any:
        def step(weights: Weights, cache: Any, table: Any, tokens: Any, lens: Any) -> Any:
            attend = ATTENTION[run.attention](table, lens)
            return llama.step(config, weights, cache, table, tokens, lens, attend)

        shapes = jax.eval_shape(lambda: (random_weights(config, run.layers), make_cache(run.batch)))
        return jax.jit(step, donate_argnums=1).lower(*shapes, *inputs[run.batch])

    runs = [_Run(b, x, attention) for b in batches for x in LAYERS for attention in _columns(x)]
    programs = _compile({run: lower(run) for run in runs})

    rate = _bytes_per_ms(repeats)
    rows = []
    logits: dict[str, jax.Array] = {}
    for layers in LAYERS:
        weights = random_weights(config, layers)
        for batch, lens in batches.items():
            own = {x: programs[_Run(batch, layers, x)] for x in _columns(layers)}
            cache = make_cache(batch)
            row = {"batch": batch, "layers": layers, "bytes": _memory(own["ours"], cache)}
            timed, logits[batch] = _time_columns(
                own, weights, cache, inputs[batch], logits.get(batch), repeats
            )
            timed["ms"]["floor"] = round(_least_bytes(config, weights, lens) / rate, 2)
            rows.append(row | timed)
        del weights
    return rows


def heading(results: dict[str, Any]) -> str:
    """Says where a run was made, and in what unit."""
    run = f"{results['device']}, {results['date']}, JAX {results['versions']['jax']}"
    return f"{run}. Milliseconds by the wall clock."


def render(results: dict[str, Any]) -> str:
    """Returns the table of whole decode steps."""
    columns = dict.fromkeys(name for row in results["rows"] for name in row["ms"])
    cells = [
        {"keys": row["batch"], "layers": row["layers"]}
        | {name: f"{row['ms'][name]:.1f}" if name in row["ms"] else "-" for name in columns}
        | {f"{name} MiB": f"{size / 2**20:.0f}" for name, size in row["bytes"].items()}
        for row in results["rows"]
    ]
    reasons = [
        f"\nNot run: on {row['batch']}, {name} {why.rstrip('.')}.\n"
        for row in results["rows"]
        for name, why in row["not_run"].items()
    ]
    table = tables.table(cells)
    return f"{heading(results)}\n\n{table}\n{''.join(reasons)}"


def command_line(
    name: str,
    description: str | None,
    argv: Sequence[str] | None,
    measure: Callable[[bool], list[Any]],
    render: Callable[[dict[str, Any]], str],
) -> None:
    """Runs and saves a benchmark of whole steps. `measure` is told whether there is a GPU."""
    parser = argparse.ArgumentParser(prog=f"python -m bench.{name}", description=description)
    default = f"build/{name}.json"
    parser.add_argument("--out", type=pathlib.Path, default=default, help="JSON to write")
    args = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")  # Weights and cache are 47 GiB.
    if not (on_gpu := jax.default_backend() == "gpu"):
        print("No GPU: running a tiny model on the XLA back end. Its times say nothing of a GPU.")
    results = machine.describe() | {"rows": measure(on_gpu)}
    tables.save(results, args.out)
    print(f"{render(results)}\nWrote {args.out}")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""

    def rows(on_gpu: bool) -> list[Any]:
        return measure(*((LLAMA3_8B, BATCHES) if on_gpu else (SMALL, SMALL_BATCHES)), repeats=5)

    command_line("model", __doc__, argv, rows, render)


if __name__ == "__main__":
    main()
