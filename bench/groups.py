"""The cases, in the groups that are run and recorded whole."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from bench.case import FLOORS, PEERS, Case
from bench.data import log_normal
from bench.decode import Decode
from bench.hybrid import DecodeLayer, KdaPrefill, MixedBatch, PackedConv
from bench.kda import KdaDecode
from bench.layer import Append, AttentionLayer
from bench.masks import MaskedDecode, MaskedPrefill
from bench.prefill import Prefill
from bench.selecting import Selecting
from bench.sharing import Planning, SharedDecode
from bench.sparse import Sparse, SparseLatent
from bench.training import InvariantDecode, InvariantPrefill, Training
from bench.tunix import RaggedStep

_SMALL_HEADS: dict[str, Any] = {"heads": (32, 4), "head_dim": 64}
_LLAMA: dict[str, Any] = {"heads": (32, 8), "head_dim": 128, "page_size": 16}
_DENSE_LLAMA: dict[str, Any] = _LLAMA | {"page_size": None}
_QWEN2: dict[str, Any] = {"heads": (28, 4), "head_dim": 128, "page_size": 16}
_GPT_OSS: dict[str, Any] = {"heads": (64, 8), "head_dim": 64, "page_size": 16}
_QWEN3_NEXT: dict[str, Any] = {"heads": (16, 2), "head_dim": 256, "page_size": 16}
_MLA: dict[str, Any] = {"head_dim": 576, "value_dim": 512, "latent": True, "page_size": 64}
_KIMI: dict[str, Any] = {"heads": (32, 32), "head_dim": 128}


def _dense_prompt(tokens: int, target: float | None = None) -> Prefill:
    return Prefill(requests=((tokens, tokens),), page_size=None, target=target, **_SMALL_HEADS)


def _chunk(tokens: int, keys: int, **fields: Any) -> Prefill:
    return Prefill(requests=((tokens, keys),), page_size=64, **_SMALL_HEADS, **fields)


def _prompts(lens: Iterable[int]) -> Prefill:
    return Prefill(requests=tuple((n, n) for n in lens), page_size=64, **_SMALL_HEADS)


def _even(size: int, keys: int, **fields: Any) -> Decode:
    return Decode(lens=(keys,) * size, **_LLAMA | fields)


def _drafts(*lens: int, target: float | None = None) -> Decode:
    shape: dict[str, Any] = {"heads": (16, 1), "head_dim": 128, "page_size": 128}
    return Decode(lens=lens, q_len=4, scales="per-token scales", target=target, **shape)


def _wide_heads(keys: int, target: float | None = None) -> Decode:
    shape: dict[str, Any] = {"heads": (24, 4), "head_dim": 256, "page_size": 64}
    return Decode(lens=(keys,), dtype=jnp.float16, target=target, **shape)


def _sparse(size: int, target: float | None = None) -> Sparse:
    shape: dict[str, Any] = {"heads": (6, 1), "head_dim": 256, "page_size": 784}
    return Sparse(size=size, selected=2051, keys=8192, dtype=jnp.float16, target=target, **shape)


def _top_2048(size: int, **fields: Any) -> Sparse:
    return Sparse(size=size, selected=2048, keys=8192, **fields)


def _with_columns(columns: tuple[str, ...], *cases: Case) -> list[Case]:
    return [replace(case, columns=(*columns, *FLOORS), target=None) for case in cases]


_DECODE_TARGETS = {
    (1, 1024): 7.0,
    (1, 32768): 50,
    (16, 4096): 92,
    (64, 4096): 357,
    (256, 1024): 360,
}
_KDA_TARGETS = {1: 3.4, 8: 12.6, 32: 46.5, 128: 182}
_LONG_AND_SHORT = _drafts(200003, *[257] * 7, target=36)

# The workloads that the kernels were tuned on, beside what a user would pick instead.
_HEADLINE: list[Case] = [
    _dense_prompt(1024, target=21),
    _dense_prompt(2048, target=54),
    _dense_prompt(4096, target=170),
    _dense_prompt(8192, target=580),
    replace(_dense_prompt(8192, target=809), heads=(32, 8), head_dim=128),
    _chunk(4096, 32768, target=2100),
    _chunk(4096, 32768, window=4096, target=330),
    *(
        _even(*batch, page_size=page_size, target=target)
        for batch, target in _DECODE_TARGETS.items()
        for page_size in (16, 64)
    ),
    _LONG_AND_SHORT,
    _drafts(200003, *[257] * 199, target=50),
    _drafts(*[257] * 8, target=9.0),
    _drafts(*[200000] * 200, target=3900),
    _wide_heads(256, target=7.0),
    _wide_heads(1024, target=8.5),
    _wide_heads(16384, target=30),
    _sparse(1, target=8),
    _sparse(4, target=10),
    _sparse(8, target=14),
    _sparse(16, target=19),
    *(KdaDecode(size=size, target=target, **_KIMI) for size, target in _KDA_TARGETS.items()),
]

# Other models' shapes and uneven batches, which show whether the tuning rules carry over.
_SHAPES: list[Case] = [
    _chunk(1024, 131072, window=2048),
    _prompts([2048] * 4),
    _prompts([4096, *[37, 201, 129, 64, 300, 77, 150, 91] * 4]),
    replace(Prefill(requests=((2048, 2048), *[(1, 4096)] * 63), **_LLAMA), page_size=64),
    Prefill(requests=((2048, 8192),), **_QWEN2),
    replace(Prefill(requests=((2048, 8192),), **_QWEN3_NEXT), page_size=64),
    Prefill(requests=((2048, 8192),), scales="no scales", **_LLAMA),
    *(Decode(lens=log_normal(size, 4096), **_QWEN2) for size in (3, 48, 130)),
    Decode(lens=log_normal(48, 4096), **_GPT_OSS),
    Decode(lens=log_normal(48, 4096), **_QWEN3_NEXT),
    Decode(lens=log_normal(48, 4096), scales="per-token scales", **_LLAMA),
    Decode(lens=log_normal(48, 4096), scales="per-token scales", **_GPT_OSS),
    _top_2048(48, **_QWEN2),
    _top_2048(130, **_QWEN3_NEXT),
    _top_2048(32, scales="per-token scales", **_LLAMA),
    KdaDecode(size=3, heads=(8, 64), head_dim=128),
    KdaDecode(size=32, heads=(16, 32), head_dim=128, per_head=True),
    KdaDecode(size=32, state_dtype=jnp.bfloat16, **_KIMI),
    KdaDecode(size=32, tokens=4, **_KIMI),
    KdaDecode(size=32, tokens=4, drafts=True, **_KIMI),
]

# What a choice of back end, layout or dtype costs.
_KERNELS = ("ours", "backend=mosaic", "backend=triton")
_BACKENDS: list[Case] = [
    *_with_columns(("ours", "backend=triton", "untuned xla"), _dense_prompt(4096)),
    *_with_columns(
        ("ours", "planned", "backend=triton", "untuned xla", "XLA gather"),
        _even(1, 1024),
        _even(16, 4096),
        _LONG_AND_SHORT,
    ),
    *_with_columns(
        ("ours", "backend=triton"),
        _chunk(4096, 32768),
        Prefill(requests=((2048, 8192),), window=4096, **_LLAMA),
        _even(16, 4096, table_tokens=131072),
        _drafts(*[200000] * 20),
    ),
    *_with_columns(("ours",), replace(_wide_heads(16384), dtype=jnp.float32)),
    *_with_columns((*_KERNELS, "untuned xla"), _sparse(1), _sparse(16)),
    *_with_columns(_KERNELS, _sparse(32), _sparse(64), _top_2048(32, **_LLAMA)),
    *_with_columns(
        ("ours", "kv", "backend=triton", "untuned xla"),
        KdaDecode(size=1, **_KIMI),
        KdaDecode(size=32, **_KIMI),
    ),
]


def _latent(heads: int, *lens: int, **fields: Any) -> Decode:
    return Decode(lens=lens, heads=(heads, 1), **_MLA | fields)


def _long_prompt(**fields: Any) -> Prefill:
    return Prefill(requests=((4096, 4096),), page_size=None, **fields)


_UNEVEN = (131072, *[1024] * 63)

# Latent attention, and the head sizes of the models that have it and of Gemma 4.
_LATENT: list[Case] = [
    _latent(16, 4096, target=9),
    _latent(16, 32768, target=22),
    _latent(16, *[4096] * 16, target=32),
    _latent(16, *[4096] * 128, target=205),
    _latent(16, *_UNEVEN, target=86),
    _latent(16, *[4096] * 128, scales="per-token scales", target=130),
    _latent(128, 4096, target=14),
    _latent(128, *[4096] * 16, target=44),
    _latent(128, *[4096] * 128, target=240),
    _latent(128, *[4096] * 128, q_len=2, target=435),
    _latent(128, *_UNEVEN, target=110),
    _long_prompt(heads=(128, 128), head_dim=192, value_dim=128, target=980),
    _long_prompt(heads=(32, 4), head_dim=512, target=1100),
    Prefill(requests=((512, 8192),), heads=(16, 1), **_MLA),
    _latent(128, *[4096] * 128, scales="per-token scales"),
    _even(16, 4096, heads=(32, 4), head_dim=512),
    _even(16, 4096, heads=(64, 4), head_dim=192, value_dim=128),
    *_with_columns(
        ("ours", "backend=triton"),
        _latent(32, *[4096] * 16),
        Prefill(requests=((512, 8192),), heads=(32, 1), **_MLA),
    ),
    *(
        _latent(heads, *log_normal(size, 4096))
        for heads in (8, 32, 64, 96)
        for size in (4, 48, 130)
    ),
]

_QWEN3_5: dict[str, Any] = {"heads": (16, 32), "head_dim": 128, "per_head": True}
_WITH_TRITON: dict[str, Any] = {
    "columns": ("ours", "backend=triton", *PEERS, "conv in XLA", *FLOORS)
}
LONG_KDA_PROMPT = KdaPrefill(size=1, tokens=8192, target=500, **_KIMI, **_WITH_TRITON)
MIXED_KDA_BATCH = MixedBatch(size=954, tokens=8192, columns=("ours", "two calls"), **_KIMI)

# The rest of a KDA or Gated DeltaNet layer.
_HYBRID: list[Case] = [
    LONG_KDA_PROMPT,
    replace(LONG_KDA_PROMPT, lower_bound=-5.0),
    replace(LONG_KDA_PROMPT, size=8, tokens=1024, target=400),
    replace(LONG_KDA_PROMPT, size=64, tokens=128, target=480),
    replace(LONG_KDA_PROMPT, heads=(8, 8), target=None),
    replace(LONG_KDA_PROMPT, tokens=512, target=None),
    *(
        KdaPrefill(size=size, tokens=8192 // size, target=target, **_QWEN3_5, **_WITH_TRITON)
        for size, target in {1: 280, 8: 155, 64: 250}.items()
    ),
    MIXED_KDA_BATCH,
    PackedConv(size=1, tokens=8192, target=150, **_KIMI, **_WITH_TRITON),
    PackedConv(size=64, tokens=128, **_KIMI, **_WITH_TRITON),
    *(
        DecodeLayer(size=size, target=target, **_KIMI, **_WITH_TRITON)
        for size, target in {1: 7.5, 8: 17.5, 32: 54}.items()
    ),
]

_FP8: dict[str, Any] = {"scales": "per-token scales"}
_LAYER_TARGETS = {(1, 1024): (8.5, 9), (8, 2048): (29.5, 22), (64, 512): (52, 35)}
_CAPPED = _long_prompt(heads=(32, 16), head_dim=128, soft_cap=50.0, target=260)
_SHORT_WINDOW = Prefill(requests=((8192, 8192),), window=128, **_GPT_OSS)


def _layer(size: int, keys: int, **fields: Any) -> AttentionLayer:
    columns = ("ours", "any order", "backend=triton", "append in XLA", *FLOORS)
    return AttentionLayer(lens=(keys,) * size, columns=columns, **_LLAMA, **fields)


def _append(**fields: Any) -> Append:
    columns = ("ours", "backend=triton", "untuned xla", *FLOORS)
    return Append(tokens=8192, columns=columns, **_LLAMA, **fields)


def _alone(*cases: Case) -> list[Case]:
    return [replace(case, columns=("ours", *FLOORS)) for case in cases]


# The whole attention layer, and the options and layouts that cost the most.
_LAYER: list[Case] = [
    *(_layer(*batch, target=bf16) for batch, (bf16, _) in _LAYER_TARGETS.items()),
    *(_layer(*batch, target=fp8, **_FP8) for batch, (_, fp8) in _LAYER_TARGETS.items()),
    _append(target=28),
    _append(target=25, **_FP8),
    _append(vectorized="plain V"),
    _append(vectorized="transposed V", **_FP8),
    *_alone(
        _CAPPED,
        replace(_CAPPED, logit_gain=16, target=None),
        replace(_CAPPED, soft_cap=None, target=None),
        replace(_SHORT_WINDOW, page_size=None, target=75),
        _SHORT_WINDOW,
        _chunk(4096, 32768, vectorized="plain V", target=2300),
        _chunk(4096, 32768, vectorized="transposed V", target=2300),
        replace(_LONG_AND_SHORT, vectorized="plain V", target=38),
        replace(_LONG_AND_SHORT, vectorized="transposed V", target=38),
        _even(16, 4096, vectorized="plain V"),
        _even(512, 512),
    ),
]


_BESIDE_UNSHARED = ("ours", "unshared", *FLOORS)
_BESIDE_CASCADE = ("ours", "unshared", "FlashInfer", *FLOORS)
_IN_BOTH_KERNELS = ("ours", "unshared", "backend=triton", "unshared triton", *FLOORS)


def _groups(groups: int, members: int, prefix: int, **fields: Any) -> SharedDecode:
    lens = (prefix + 256,) * (groups * members)
    fields = _LLAMA | {"columns": _BESIDE_UNSHARED} | fields
    return SharedDecode(lens=lens, members=members, prefix=prefix, **fields)


def _nothing_shared(*lens: int) -> SharedDecode:
    return SharedDecode(lens=lens, columns=_BESIDE_UNSHARED, **_LLAMA)


def _planning(groups: int, members: int, prefix: int) -> Planning:
    case = _groups(groups, members, prefix, table_tokens=131072, columns=("ours", "in XLA"))
    return Planning(**vars(replace(case, target=25)))


# Shared prefixes: where they gain most, where they might lose, and the planner's own time.
_SHARING: list[Case] = [
    _groups(8, 16, 4096, page_size=64, target=105, columns=_BESIDE_CASCADE),
    _groups(1, 128, 16384, page_size=64, target=95, columns=_BESIDE_CASCADE),
    _groups(8, 16, 4096, target=105, columns=_IN_BOTH_KERNELS),
    _groups(1, 128, 16384, target=95, columns=_IN_BOTH_KERNELS),
    _groups(8, 16, 4096, **_FP8),
    _groups(8, 16, 4096, heads=(16, 1), **_MLA),
    *(
        _groups(64 // members, members, prefix)
        for members in (2, 4, 8, 64)
        for prefix in (256, 1024, 4096, 32768)
    ),
    _groups(1, 2, 256),
    _groups(1, 2, 16384),
    _groups(1, 8, 2048),
    _nothing_shared(*[2048] * 8),
    replace(_nothing_shared(*[4096] * 16), columns=_IN_BOTH_KERNELS),
    _nothing_shared(*[1024] * 256),
    _nothing_shared(*log_normal(48, 4096)),
    _planning(16, 16, 4096),
    _planning(1, 256, 130816),
]

_BESIDE_KEYWORDS = ("ours", "keywords", *FLOORS)
_MASKED_IN_BOTH = ("ours", "keywords", "backend=triton", "keywords triton", *FLOORS)


def _masked(tokens: int, keys: int = 0, size: int = 1, **fields: Any) -> MaskedPrefill:
    fields = _LLAMA | {"page_size": None, "columns": _BESIDE_KEYWORDS} | fields
    return MaskedPrefill(requests=((tokens, keys or tokens),) * size, **fields)


def _tree(drafts: int, **fields: Any) -> MaskedDecode:
    return MaskedDecode(
        lens=(4096,) * 64, q_len=drafts, columns=_MASKED_IN_BOTH, **_LLAMA, **fields
    )


def _ragged(*requests: tuple[int, int], **fields: Any) -> RaggedStep:
    return RaggedStep(requests=requests, **_LLAMA, **fields)


# Masks beyond the causal one, the other quantised dtypes, and the version 3 ragged call.
_MASKS: list[Case] = [
    *(_masked(tokens, **_SMALL_HEADS) for tokens in (1024, 2048, 8192)),
    _masked(8192, columns=_MASKED_IN_BOTH),
    _masked(4096, heads=(32, 32)),
    _masked(4096, 32768, page_size=64, **_SMALL_HEADS),
    _masked(4096, 32768, page_size=64, window=4096, **_SMALL_HEADS),
    _masked(8192, page_size=16, window=4096),
    _masked(8192, window=1024),
    _masked(8192, window=1024, heads=(16, 8), head_dim=256),
    _masked(8192, window=128, heads=(64, 8), head_dim=64),
    _masked(8192, window=128, **_GPT_OSS),
    _masked(8192, window=512, heads=(64, 8), head_dim=64),
    _masked(8192, window=128, head_dim=64),
    _masked(8192, window=65, causal=False, heads=(12, 12), head_dim=64),
    _masked(8192, size=4),
    _masked(32768, chunk=8192),
    _tree(16, target=400),
    _tree(32),
    _tree(64),
    MaskedDecode(lens=(12288,) * 64, chunk=8192, columns=_MASKED_IN_BOTH, **_LLAMA),
    MaskedDecode(lens=(9216,), chunk=8192, columns=_MASKED_IN_BOTH, **_LLAMA),
    *(
        replace(case, quantized=dtype, columns=("ours", "backend=triton"))
        for case in (
            _even(64, 4096, **_FP8),
            replace(Decode(lens=log_normal(48, 4096), **_FP8, **_GPT_OSS), page_size=64),
            Prefill(requests=((2048, 8192),), **_FP8, **_LLAMA),
            _latent(32, *[4096] * 64, **_FP8),
        )
        for dtype in (jnp.float8_e4m3fn, jnp.int8, jnp.float8_e5m2)
    ),
    _ragged((1, 1024), decode_only=True),
    _ragged(*[(1, 2048)] * 8, decode_only=True),
    _ragged(*[(1, 4096)] * 64, decode_only=True),
    _ragged(*[(1, 4096)] * 64),
    _ragged(*[(512, 512)] * 4),
    _ragged((2048, 8192)),
    _ragged((2048, 2048), *[(1, 4096)] * 63),
]


def _sparse_latent(heads: int, size: int, **fields: Any) -> SparseLatent:
    fields = _MLA | {"ds_mla": True} | fields
    return SparseLatent(size=size, heads=(heads, 1), selected=2048, keys=32768, **fields)


def _selecting(size: int, **fields: Any) -> Selecting:
    index: dict[str, Any] = {"heads": (64, 1), "head_dim": 128, "keys": 32768, "top_k": 2048}
    return Selecting(size=size, page_size=64, **index | _FP8 | fields)


# The two halves of DeepSeek's sparse attention, and then other shapes of each.
_SPARSE: list[Case] = [
    _sparse_latent(8, 1, target=8),
    _sparse_latent(8, 16, target=17),
    _sparse_latent(64, 16, target=26),
    _sparse_latent(128, 1, target=13),
    _sparse_latent(128, 16, target=34),
    _sparse_latent(128, 128, target=170),
    _sparse_latent(128, 4096, is_chunk=True, ds_mla=False, target=3700),
    _selecting(1, target=14),
    _selecting(16, target=38),
    _selecting(128, target=210),
    _sparse_latent(8, 48),
    _sparse_latent(20, 48, ds_mla=False),
    _sparse_latent(96, 48, ds_mla=False, **_FP8),
    _sparse_latent(128, 4096, is_chunk=True),
    _selecting(16, capacity=2**20),
    _selecting(1, keys=131072),
    _selecting(1, keys=2**20),
    _selecting(48, heads=(4, 1), head_dim=256, keys=8192, top_k=512, scales=None),
    _selecting(2048, is_chunk=True),
    _latent(16, *[4096] * 128, ds_mla=True),
    _latent(128, *[4096] * 16, ds_mla=True),
]
# Sparse decode of ordinary caches, as the groups above have it, and beside Triton.
_SPARSE += [
    replace(case, columns=("ours", "backend=triton", "FlashInfer", "read"))
    for case in {x.label: x for x in (*_BACKENDS, *_SHAPES, *_HEADLINE)}.values()
    if isinstance(case, Sparse)
]


def _training(size: int, tokens: int, **fields: Any) -> Training:
    return Training(requests=((tokens, tokens),) * size, **_DENSE_LLAMA | fields)


def _invariant_prefill(tokens: int, keys: int, **fields: Any) -> InvariantPrefill:
    return InvariantPrefill(requests=((tokens, keys),), **_DENSE_LLAMA | fields)


def _invariant_decode(*lens: int, **fields: Any) -> InvariantDecode:
    return InvariantDecode(lens=lens, **_LLAMA | fields)


_TRAINING = [
    _training(1, 8192, target=3500),
    _training(1, 8192, **_SMALL_HEADS, target=2250),
    _training(4, 2048, target=1150),
    _training(4, 2048, **_SMALL_HEADS, target=750),
    _training(32, 512),
    _training(2, 4096, heads=(16, 2), head_dim=256),
    _training(2, 4096, heads=(16, 16), head_dim=192, value_dim=128),
    _training(1, 4096, heads=(8, 1)),
    _training(1, 8192, heads=(64, 8), head_dim=64, window=128),
    _training(1, 4096, heads=(32, 16), soft_cap=50.0),
    *_with_columns(("ours", "backend=xla"), _training(1, 2048)),
    *_with_columns(
        ("ours", "invariant", "backend=triton", "invariant triton"),
        _invariant_prefill(8192, 8192),
        _invariant_decode(*[4096] * 64),
        _invariant_decode(32768),
    ),
    *_with_columns(
        ("ours", "invariant"),
        _invariant_prefill(8192, 8192, **_SMALL_HEADS),
        _invariant_prefill(8192, 8192, heads=(16, 2), head_dim=256),
        _invariant_prefill(8192, 8192, heads=(64, 8), head_dim=64, window=128),
        _invariant_prefill(128, 32768, page_size=16),
        _invariant_decode(*[4096] * 64, **_SMALL_HEADS),
        _invariant_decode(*[4096] * 64, **_QWEN3_NEXT),
        _invariant_decode(*log_normal(48, 4096)),
        _invariant_decode(1024),
        _invariant_decode(4096),
        _invariant_decode(131072),
    ),
]

GROUPS = {
    "headline": _HEADLINE,
    "shapes": _SHAPES,
    "latent": _LATENT,
    "hybrid": _HYBRID,
    "layer": _LAYER,
    "sharing": _SHARING,
    "masks": _MASKS,
    "sparse": _SPARSE,
    "training": _TRAINING,
    "backends": _BACKENDS,
}

# For a machine with no GPU.
SMALL: list[Case] = [
    _dense_prompt(256),
    _chunk(64, 512, window=128),
    _prompts([70, 9]),
    _training(2, 40, heads=(4, 2)),
    *_with_columns(
        ("ours", "FlashInfer", "XLA gather"),
        _even(4, 256),
        _latent(12, 300, 70),
        _drafts(2003, *[57] * 7),
        replace(_sparse(2), selected=67, keys=1000),
    ),
    replace(_sparse_latent(8, 2), selected=67, keys=1000),
    _selecting(3, keys=1000, top_k=67, is_chunk=True),
    KdaDecode(size=2, heads=(8, 16), head_dim=128),
    KdaPrefill(size=2, tokens=100, heads=(2, 2), head_dim=128),
    PackedConv(size=2, tokens=10, heads=(1, 1), head_dim=64),
    DecodeLayer(size=2, heads=(1, 1), head_dim=64),
    Append(tokens=32, **_LLAMA, **_FP8),
    AttentionLayer(lens=(40, 40), **_LLAMA),
    _groups(1, 2, 256, heads=(4, 1)),
]
