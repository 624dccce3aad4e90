"""The calls that the compile checks and the fingerprints take.

Most come from the tuning rules. A grid of calls is put to each rule, and one is kept for every
config that it chooses at each head size. A grid runs from light to heavy and the last call wins,
so that each config is compiled under its greatest need for registers.
"""

import functools
import itertools

import jax

from pallas_attn.core import backends
from pallas_attn.parts.mosaic.config import HEAD_DIMS, HEAD_SIZES, LATENT_SIZES
from tests.support.call_shapes import (
    DS_MLA,
    append,
    backward,
    config_of,
    conv,
    decode,
    extras,
    kda,
    kda_prefill,
    masked,
    merge,
    paged_prefill,
    prefill,
    select,
    sharing,
    sparse,
    spec,
)
from tests.support.machine import H100
from tests.support.problems import BF16, E5M2, FP8, FP16, FP32, INT8

_HEAD_DIMS = [keys if keys == values else (keys, values) for keys, values in HEAD_SIZES]
_LATENT = {"layout": "latent"}
_KIMI = (32, 32), (128, 128)
_QWEN = (16, 32), (128, 128)


def _decode_grid():
    for head_dim, cache, q_len in itertools.product(_HEAD_DIMS, (BF16, FP8), range(1, 9)):
        yield head_dim, decode(48, q_len, (16, 2), head_dim, 16, BF16, cache, **extras(16))


def _sparse_grid():
    """Its consumers are decode's, so the fewest rows and the most are enough."""
    for head_dim, cache, heads in itertools.product(HEAD_DIMS, (BF16, FP8), (8, 64)):
        yield head_dim, sparse(4, (heads, 1), head_dim, 1, BF16, cache, **extras(heads))
    for cache, heads in itertools.product((BF16, FP8, DS_MLA), (16, 128)):
        options = _LATENT | extras(heads) | {"width": 2048}
        yield cache.__name__, sparse(128, (heads, 1), (576, 512), 64, BF16, cache, **options)


def _select_grid():
    for width, dtype, chunks in itertools.product(HEAD_DIMS, (FP8, BF16), (False, True)):
        yield width, select(512, 64, width, BF16, dtype, chunks=chunks, capacity=8192)


def _prefill_grid():
    choices = itertools.product(_HEAD_DIMS, (BF16, FP8), (None, 50.0), (256, 4096))
    for head_dim, cache, soft_cap, tokens in choices:
        options = extras(28) | {"soft_cap": soft_cap, "tokens": tokens}
        yield head_dim, paged_prefill((28, 2), head_dim, 16, BF16, cache, **options)
    for head_dim, window in ((64, 128), (64, 160), (128, 512)):
        options = extras(28) | {"soft_cap": None, "window": window}
        yield head_dim, paged_prefill((28, 2), head_dim, 16, BF16, BF16, **options)


def _latent_decode_grid():
    for sizes, cache, heads in itertools.product(LATENT_SIZES, (BF16, FP8), (16, 128)):
        yield sizes, decode(48, 1, (heads, 1), sizes, 16, BF16, cache, **_LATENT, **extras(heads))


def _latent_prefill_grid():
    """A latent with no rotary part has the same configs, and needs fewer registers."""
    for sizes, cache in itertools.product(((320, 256), (576, 512)), (BF16, FP8)):
        yield sizes, paged_prefill((20, 1), sizes, 16, BF16, cache, **_LATENT, **extras(20))


def _sharing_grid():
    """A request of many rows has a group's consumer, so a few of those are enough."""
    for head_dim, cache in itertools.product(_HEAD_DIMS, (BF16, FP8)):
        for heads in (16, 64) if head_dim in (128, 256) else (16,):
            yield head_dim, sharing(48, 1, (heads, 2), head_dim, 16, BF16, cache, **extras(heads))
    for sizes, cache in itertools.product(LATENT_SIZES[::2], (BF16, FP8)):
        for heads in (16, 32) if sizes[1] == 512 else (16,):
            options = _LATENT | extras(heads)
            yield sizes, sharing(48, 1, (heads, 1), sizes, 16, BF16, cache, **options)


def _kda_grid():
    for k_dim, size in itertools.product(HEAD_DIMS, (1, 4, 8, 32)):
        yield k_dim, kda(size, 4, (k_dim, 128), "kv", BF16)


def _kda_prefill_grid():
    """One request leaves a scan's CTA one consumer, and many give it two."""
    for k_dim, per_head, size in itertools.product((64, 128), (False, True), (1, 64)):
        yield k_dim, kda_prefill(size, 8192, (16, 32), (k_dim, 128), "kv", BF16, per_head=per_head)


def _conv_grid():
    for channels in (128, 256, 512, 12288):
        yield channels, conv(8, (8192,), channels)


GRIDS = {
    "decode": _decode_grid,
    "sparse": _sparse_grid,
    "select": _select_grid,
    "prefill": _prefill_grid,
    "latent decode": _latent_decode_grid,
    "latent prefill": _latent_prefill_grid,
    "sharing": _sharing_grid,
    "KDA": _kda_grid,
    "KDA prefill": _kda_prefill_grid,
    "conv": _conv_grid,
}


def _triton_grid():
    """Decode and prefill share a rule, which goes by the rows of a KV head."""
    dtypes = (BF16, BF16), (BF16, FP8), (FP32, FP32)
    for head_dim, pair, q_len in itertools.product(HEAD_DIMS, dtypes, (1, 2, 4, 8, 16)):
        yield (head_dim, pair), decode(48, q_len, (16, 2), head_dim, 16, *pair)
    for sizes, pair, heads in itertools.product(LATENT_SIZES[::2], dtypes[:2], (16, 128)):
        yield (sizes, pair), decode(48, 1, (heads, 1), sizes, 16, *pair, **_LATENT)


def _one_for_each_config(backend, grid, target):
    with backends.tracing_for(target):
        return {(shape, config_of(backend, *call)): call for shape, call in grid}


def by_config(family):
    """Returns a call for each pair of a head size and a config that Mosaic's rule chooses."""
    return _one_for_each_config("mosaic", GRIDS[family](), H100)


def triton_attention(target):
    """Returns a call by name for each config that Triton's rule chooses on a card."""
    found = _one_for_each_config("triton", _triton_grid(), target)
    return {
        _name(f"{dtypes[1].__name__} cache", head_dim, config): call
        for ((head_dim, dtypes), config), call in found.items()
    }


def _name(family, head_dim, config):
    fields = dict(vars(config))
    if "group" in fields:
        fields = vars(config.own) | {"group_block_q": config.group.block_q}
    if "form" in fields:
        fields["form"] = "factored" if config.form.factored else "plain"
        del fields["decode"]
    if "registers" in fields:
        fields["registers"] = "/".join(map(str, config.registers.by_role.values()))
    return f"{family}, D {head_dim}: " + " ".join(f"{name}={x}" for name, x in fields.items())


def add_part_flag(parser):
    """`--part 2/3` becomes the slice that takes the second call of every three."""

    def part(text):
        number, count = map(int, text.split("/"))
        return slice(number - 1, None, count)

    parser.add_argument(
        "--part", type=part, default="1/1", help="take a share of the calls, as 2/3"
    )


def _stacked(function, args, *, sinks=False):
    """The same call in a loop that slices its inputs and stacks its results, as a scan may."""
    args = (*args, spec(args[0].shape[-2:-1], FP32))
    stacks = jax.tree.map(lambda x: spec((3, *x.shape), x.dtype), args)

    def looped(*stacks, backend):
        def one(*args):
            return function(*args[:-1], sinks=args[-1] if sinks else None, backend=backend)

        return jax.vmap(one)(*stacks)

    return looped, stacks


# With its first argument donated, each of these must be one launch and nothing else.
SINGLE_LAUNCHES = {
    "KDA": kda(32, 1, (128, 128), "vk", FP32),
    "KDA, kv": kda(32, 1, (128, 128), "kv", FP32, lower_bound=-5.0),
    "Gated DeltaNet, drafts, K 64": kda(32, 4, (64, 256), "vk", BF16, per_head=True),
    "append": append(8192, 128, BF16),
    "append, FP8, vectorized": append(8192, 256, FP8, "vectorized"),
    "append, latent, int8": append(64, 576, INT8, "latent"),
    "append, 656 bytes": append(64, 576, DS_MLA, "latent"),
    "conv, decode": conv(32, (32,), 12288),
    "conv, drafts": conv(32, (32, 4), 8192, drafts=True),
    "conv, packed, float32": conv(8, (8192,), 12288, dtype=FP32),
}

# The bytes that a kernel may spill. This one folds a segment with two outputs in its registers.
SPILLS = {"invariant prefill, D 128": 128}

# What no config tells apart: where keys come from, schedules, and what XLA does around a kernel.
_OTHER_PATHS = {
    "decode, stacked": _stacked(*decode(8, 1, (64, 8), 64, 16, BF16, BF16), sinks=True),
    "decode, one request, fp16": decode(1, 1, (24, 4), 256, 64, FP16, FP16),
    "decode, split_size": decode(16, 2, (64, 8), 64, 64, FP16, FP8, split_size=1024),
    "decode, large pages": decode(200, 4, (16, 1), 128, 128, BF16, FP8),
    "dense prefill, stacked": _stacked(*prefill(4096, (32, 4), 64)),
    "dense prefill, unaligned": prefill(4099, (32, 8), 128),
    "dense prefill, unaligned, every option": prefill(4099, (14, 2), 256, **extras(14)),
    "dense prefill, unaligned, 192/128": prefill(4099, (8, 8), (192, 128)),
    "dense prefill, unaligned, 512": prefill(4099, (8, 2), 512),
    "sparse, 512": sparse(4, (64, 1), 512, 1, BF16, BF16, **extras(64)),
    "sparse, 512, FP8": sparse(4, (8, 1), 512, 1, BF16, FP8, **extras(8)),
    "decode, 656 bytes": decode(48, 2, (32, 1), (576, 512), 64, FP16, DS_MLA, **_LATENT),
    "select, one row": select(1, 64, 128, FP8, FP8, chunks=False),
    "select, in parts": select(8, 4, 128, FP8, FP8, capacity=2**20),
    "sharing, and its planner": sharing(
        512, 1, (32, 8), 128, 16, BF16, BF16, window=4096, with_planner=True
    ),
    "sharing, vectorized": sharing(8, 2, (16, 2), 256, 16, BF16, BF16, "vectorized"),
    "sharing, few requests": sharing(8, 1, (32, 8), 128, 16, BF16, BF16, **extras(32)),
    "decode, tabled": decode(300, 1, (32, 8), 128, 16, BF16, BF16),
    "latent decode, 256 requests": decode(256, 2, (128, 1), (576, 512), 64, FP16, FP16, **_LATENT),
    "decode, vectorized": decode(48, 4, (16, 1), 256, 16, BF16, BF16, "vectorized"),
    "decode, vectorized, FP8": decode(48, 1, (8, 2), 64, 256, BF16, FP8, "vectorized"),
    **{
        f"prefill, vectorized, D {size}, cap {cap}": paged_prefill(
            (8, 2), size, 64, BF16, BF16, "vectorized", **extras(8) | {"soft_cap": cap}
        )
        for size, cap in ((64, None), (64, 50.0), (128, 50.0), (256, None))
    },
    "key_ranges, dense prefill, D 64": masked(prefill(4096, (32, 4), 64)),
    "key_ranges, dense prefill, one head in a group": masked(prefill(1024, (12, 12), 64)),
    "key_ranges, paged prefill, D 128": masked(paged_prefill((32, 8), 128, 16, BF16, BF16)),
    "key_ranges, paged prefill, D 256": masked(paged_prefill((16, 8), 256, 16, BF16, BF16)),
    "key_ranges, decode, int8": masked(decode(48, 1, (40, 8), 128, 16, BF16, INT8)),
    "tree of 64": masked(decode(48, 64, (32, 8), 128, 16, BF16, BF16, **extras(32)), tree=True),
    "tree of 4, e5m2": masked(decode(48, 4, (32, 8), 128, 16, BF16, E5M2), tree=True),
    **{f"backward, D {size}": backward(prefill(4096, (32, 8), size)) for size in _HEAD_DIMS[:4]},
    "backward, every option": backward(prefill(1000, (8, 1), 128, **extras(8))),
    "invariant decode": decode(4, 1, (32, 8), 128, 16, BF16, BF16, invariant=True),
    "invariant prefill, D 64": prefill(4096, (32, 4), 64, invariant=True),
    "invariant prefill, D 128": prefill(4096, (32, 8), 128, invariant=True),
    "merge": merge(3, 8192, 32, 128),
    "merge, 512": merge(3, 8192, 32, 512),
    "KDA, stacked": _stacked(*kda(1, 1, (128, 128), "vk", FP32)),
    "KDA prefill, fp16, rounds": kda_prefill(4, 65536, *_KIMI, dtype=FP16, lower_bound=-5.0),
    "KDA prefill, float32 gates": kda_prefill(4, 8192, *_KIMI, gate_dtype=FP32),
    "KDA prefill, bounded gate": kda_prefill(4, 8192, *_KIMI, lower_bound=-5.0),
    "Gated DeltaNet prefill, fp16": kda_prefill(4, 8192, *_QWEN, dtype=FP16, per_head=True),
}


@functools.cache
def mosaic():
    """Returns Mosaic's calls by name."""
    generated = {
        _name(family, *key): call for family in GRIDS for key, call in by_config(family).items()
    }
    return generated | _OTHER_PATHS | SINGLE_LAUNCHES


# Each of Triton's kernels and ways to load, which are compiled for six cards.
TRITON = {
    "decode": decode(64, 1, (32, 8), 128, 16, BF16, BF16),
    "decode, FP8, every option": decode(200, 4, (16, 1), 128, 128, BF16, FP8, **extras(16)),
    "decode, float32, D 256": decode(1, 1, (24, 4), 256, 64, FP32, FP32),
    "shared prefixes": sharing(64, 1, (32, 8), 128, 16, BF16, BF16),
    "sparse, D 256": sparse(16, (6, 1), 256, 784, FP16, FP16),
    "sparse, 656 bytes": sparse(16, (16, 1), (576, 512), 64, BF16, DS_MLA, **_LATENT),
    "select": select(16, 64, 128, FP8, FP8),
    "append, 656 bytes": append(64, 576, DS_MLA, "latent"),
    "prefill, D 64": prefill(4096, (32, 4), 64),
    "paged prefill, FP8, D 128": paged_prefill((32, 8), 128, 16, BF16, FP8),
    "paged prefill, D 96, vectorized": paged_prefill((32, 8), 96, 16, BF16, BF16, "vectorized"),
    "decode, vectorized, large pages": decode(1, 1, (8, 2), 128, 64, BF16, BF16, "vectorized"),
    "invariant decode": decode(64, 1, (32, 8), 128, 16, BF16, BF16, invariant=True),
    "latent chunks": paged_prefill((16, 1), (576, 512), 64, BF16, BF16, **_LATENT),
    "merge": merge(3, 8192, 32, 80),
    "KDA": kda(32, 4, (128, 128), "vk", FP32),
    "KDA prefill": kda_prefill(4, 8192, *_KIMI),
    "Gated DeltaNet prefill": kda_prefill(4, 8192, (30, 30), (96, 192), per_head=True),
    "conv": conv(8, (8192,), 12288),
    "append, FP8": append(64, 96, FP8),
    "key_ranges, prefill": masked(prefill(4096, (32, 4), 64)),
    "key_ranges, decode, int8": masked(decode(48, 2, (32, 8), 128, 16, BF16, INT8)),
    "tree, e5m2": masked(decode(48, 40, (8, 8), 64, 16, BF16, E5M2, window=99), tree=True),
}
