"""Writes what each back end supports into the docs: `python -m scripts.support_table`.

Each row is a call or a card, and each cell is what the library's own predicate says of it.
"""

import functools
import pathlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from tabulate import tabulate

import pallas_attn as pa
from pallas_attn.core import backends, checks
from pallas_attn.core.backends import Reasons, Target
from scripts import marks

PAGE = pathlib.Path(__file__).parents[1] / "docs/backends.md"

_ONE_SLOT: Any = [0]
_ONE_PAGE: Any = [[0]]

_CARDS = {
    "Hopper (H100, H200)": "9.0",
    "Ampere (A100, A10, RTX 30)": "8.0",
    "Ada (L4, L40, RTX 40)": "8.9",
    "Blackwell (B200, RTX 50)": "10.0",
    "AMD (MI300, MI355)": "gfx950",
    "AMD's RDNA cards (Radeon RX)": "gfx1100",
    "Turing (T4) and older": "7.5",
}


def unsupported(function: Callable[..., Any], *args: Any) -> Reasons:
    """Returns the reasons that a call hands to `backends.choose`, and stops it there."""
    with mock.patch.object(backends, "choose", side_effect=InterruptedError) as choose:
        try:
            jax.eval_shape(lambda *args: function(*args), *args)
        except InterruptedError:
            return choose.call_args.args[-1]
    raise ValueError("The call chose no back end.")


def _attention(
    function: str,
    *,
    q: Any = jnp.bfloat16,
    kv: Any = None,
    size: int = 128,
    value_size: int | None = None,
    page: int = 16,
    tokens: int = 1,
    layout: Any = "NHD",
) -> Any:
    cache: Any
    if layout == "fp8_ds_mla":
        cache = pa.LatentCache.zeros(4, page, size, jnp.uint8, value_dim=512, format=layout)
    elif layout == "latent":
        cache = pa.LatentCache.zeros(4, page, size, q, value_dim=value_size)
    else:
        cache = pa.PagedKVCache.zeros(
            4, page, 2, size, kv or q, layout=layout, value_dim=value_size
        )
    queries, table, lens = jnp.zeros((1, tokens, 14, size), q), [[0]], [1]
    if function == "decode":
        return pa.paged_decode(queries, cache, table, lens, scale=1.0)  # type: ignore[call-overload]
    if function == "prefill":
        return pa.paged_prefill(queries[0], cache, table, lens, [0, 1], scale=1.0)  # type: ignore[call-overload]
    return pa.sparse_decode(queries[:, 0], cache, table, table, scale=1.0)  # type: ignore[call-overload]


def _select(heads: int, size: int, dtype: Any = jnp.bfloat16) -> Any:
    cache = pa.LatentCache.zeros(1, 1, size, dtype)
    return pa.select_tokens(
        jnp.zeros((1, heads, size), dtype), cache, _ONE_PAGE, _ONE_SLOT, top_k=1
    )


def _append(size: int) -> Any:
    new = jnp.zeros((1, 1, size))
    return pa.append_kv(pa.PagedKVCache.zeros(1, 1, 1, size, new.dtype), new, new, _ONE_SLOT)


def _merge(size: int) -> Any:
    return pa.merge_states(jnp.zeros((2, size)), jnp.zeros(2))


def _kda(size: int) -> Any:
    x, gate, state = jnp.zeros((1, 1, size)), jnp.zeros((1, 1)), jnp.zeros((1, 1, size, size))
    return pa.kda_decode(x, x, x, gate, gate, state, _ONE_SLOT, A_log=gate[0], dt_bias=gate[0])


def _kda_prefill(k_dim: int, v_dim: int, dtype: Any = jnp.bfloat16, *, l2norm: bool = True) -> Any:
    x, gate = jnp.zeros((1, 2 * k_dim + v_dim), dtype), jnp.zeros((1, 1))
    batch: Any = x, gate, gate, jnp.zeros((1, 1, v_dim, k_dim)), _ONE_SLOT, [0, 1]
    return pa.kda_packed_prefill(*batch, A_log=gate[0], dt_bias=gate[0], l2norm=l2norm)


def _conv(channels: int) -> Any:
    x, history = jnp.zeros((1, channels)), jnp.zeros((1, 3, channels))
    return pa.causal_conv(x, jnp.zeros((channels, 4)), history, _ONE_SLOT)


def _calls() -> dict[str, list[Callable[[], Any]]]:
    """Returns the calls that each row stands for."""

    def each(functions: str = "decode prefill sparse", **choices: Any) -> list[Callable[[], Any]]:
        fixed = {name: x for name, x in choices.items() if not isinstance(x, list)}
        return [
            functools.partial(_attention, function, **fixed, **{name: value})
            for function in functions.split()
            for name in choices.keys() - fixed
            for value in choices[name]
        ]

    def sizes(call: Callable[[int], Any], *values: int) -> list[Callable[[], Any]]:
        return [functools.partial(call, size) for size in values]

    def prefills(*cases: tuple[Any, ...]) -> list[Callable[[], Any]]:
        return [functools.partial(_kda_prefill, *case) for case in cases]

    def selections(*cases: tuple[Any, ...]) -> list[Callable[[], Any]]:
        return [functools.partial(_select, *case) for case in cases]

    ds_mla: Any = {"layout": "fp8_ds_mla", "size": 576, "q": [jnp.bfloat16, jnp.float16]}
    return {
        "bfloat16 or float16, in q and the cache alike": each(q=[jnp.bfloat16, jnp.float16]),
        "Either, with an FP8 or int8 cache": each(q=jnp.bfloat16, kv=list(checks.QUANTIZED))
        + each(q=jnp.float16, kv=list(checks.QUANTIZED)),
        "float32 queries": each(q=jnp.float32, kv=[jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn]),
        "Any other pair of dtypes": each(kv=[jnp.float16, jnp.float32]),
        "Head size 64, 128, 256 or 512": each(size=[64, 128, 256, 512]),
        "Keys of 192 with values of 128": each(size=192, value_size=[128]),
        "Other head sizes up to 512, such as 80 and 96": each(size=[1, 80, 96, 192]),
        "Head size past 512, or past 256 in float32": each(size=[513])
        + each(size=[257], q=jnp.float32),
        "Other unequal head sizes for K and V": each(value_size=[64, 256]),
        "A latent of 512+64, 512+0 or 256+64": each(
            layout="latent", size=[576, 512], value_size=512
        )
        + each(layout="latent", size=[320], value_size=256),
        "Any other latent of up to 512, or 256 in float32": each(
            layout="latent", size=[80, 112], value_size=80
        ),
        '`"fp8_ds_mla"`, in `paged_decode` and `sparse_decode`': each(
            "decode sparse", page=1, **ds_mla
        ),
        '`"fp8_ds_mla"`, in `paged_prefill`': each("prefill", **ds_mla),
        'Every layout but `"vectorized"`': each(
            layout=["NHD", "HND", "heads_first", "interleaved"]
        ),
        'The `"vectorized"` layout, up to a head size of 256': each(
            "decode prefill", layout="vectorized", size=[64, 256]
        ),
        "That layout with heads of 512, or in `sparse_decode`": each(
            layout="vectorized", size=[512]
        )
        + each("sparse", layout=["vectorized"]),
        "Pages of a multiple of 16": each(page=[16, 48, 784]),
        "Other pages, in `paged_decode` and `paged_prefill`": each(
            "decode prefill", page=[1, 8, 100]
        ),
        "Other pages, in `sparse_decode`": each("sparse", page=[1, 8, 100]),
        "`paged_decode` of up to 64 tokens per request": each("decode", tokens=[1, 64]),
        "`paged_decode` of more": each("decode", tokens=[65, 100]),
        "`select_tokens` with up to 64 heads of 64, 128 or 256": selections(
            (1, 64), (64, 256), (64, 128, jnp.float8_e4m3fn)
        ),
        "The same with other sizes up to 256, or 128 in float32": selections(
            (64, 200), (64, 128, jnp.float32)
        ),
        "`select_tokens` with more heads": selections((65, 64)),
        "Appending heads of a multiple of 8 up to 128, or of 64 up to 1024": sizes(
            _append, *range(8, 129, 8), *range(64, 1025, 64)
        ),
        "Appending heads that are no multiple of 8": sizes(_append, 1, 20, 1001),
        "`merge_states` with D of 64, 128, 256 or 512": sizes(_merge, 64, 128, 256, 512),
        "`merge_states` with any other D": sizes(_merge, 1, 80, 4096),
        "KDA decode with K and V of 64, 128 or 256": sizes(_kda, 64, 128, 256),
        "KDA decode with other sizes up to 1024": sizes(_kda, 1, 96, 1024),
        "KDA prefill with K of 64 or 128, V of 64, 128 or 256": prefills(
            (64, 256), (128, 128, jnp.float16)
        ),
        "KDA prefill with other K up to 128, V up to 1024": prefills((96, 192), (1, 1024)),
        "KDA prefill with larger K, float32 or `l2norm=False`": [
            *prefills((256, 128), (128, 128, jnp.float32)),
            functools.partial(_kda_prefill, 128, 128, l2norm=False),
        ],
        "`causal_conv` of a multiple of 128 channels": sizes(_conv, 128, 11520),
        "`causal_conv` of any other": sizes(_conv, 1, 200),
    }


def render() -> str:
    """Returns the table. XLA has no predicate, since it takes everything."""
    verdicts = {
        name: [{k: backends.wrong_gpu(k, Target(name, capability, 1)) for k in backends.KERNELS}]
        for name, capability in _CARDS.items()
    }
    verdicts |= {
        name: [dict(unsupported(call)) for call in calls] for name, calls in _calls().items()
    }
    rows = []
    for name, found in verdicts.items():
        (cells,) = {tuple("-" if x[k] else "Yes" for k in backends.KERNELS) for x in found}
        rows.append((name, *cells, "Yes"))
    headers = ("", *(f'`"{name}"`' for name in (*backends.KERNELS, "xla")))
    return tabulate(rows, headers, tablefmt="github") + "\n"


def current_page() -> str:
    """Returns the page, with the table between its markers."""
    return marks.fill(PAGE.read_text(), "support", render())


if __name__ == "__main__":
    PAGE.write_text(current_page())
