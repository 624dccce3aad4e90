"""FlashInfer's attention kernels, called on JAX's arrays through PyTorch.

Each case tries every kernel that may serve it, and FA2 with several splits. They plan on the host,
which is not timed. Each runs in a CUDA graph, with dependent launches if it has them.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench import pytorch
from bench.attention import Attention
from bench.case import Contender

_WORKSPACE_BYTES = 2**29
_BLOCKS = (64, 128, 132, 256, 264, 396, 528, 1056)  # FA2's splits aim at grids of these sizes.


class Arrays(NamedTuple):
    """A batch in FlashInfer's form. It serves as JAX's arrays, and then as PyTorch's."""

    q: Any  # [N, Hq, D]
    kv: Any  # [pages, 2, page size, Hkv, D], or a latent's [pages, page size, W]
    scales: Any  # The same without D, or None.
    page_table: Any
    kv_lens: Any
    q_lens: Any


def convert(q: Any, cache: pa.PagedKVCache, table: Any, kv_lens: Any, q_lens: Any) -> Arrays:
    """Joins K and V. PyTorch takes FP8 as bytes."""
    kv, scales = jnp.stack([cache.k, jnp.asarray(cache.v)], axis=1), None
    if cache.k_scale is not None and cache.v_scale is not None:
        scales = jnp.stack([cache.k_scale.mT, cache.v_scale.mT], axis=1)
    kv = kv.view(jnp.uint8) if kv.itemsize == 1 else kv
    q_lens = jnp.full(len(table), q_lens, jnp.int32)
    return Arrays(q.reshape(-1, *q.shape[-2:]), kv, scales, table, kv_lens, q_lens)


def convert_latent(q: Any, cache: Any, table: Any, kv_lens: Any, q_lens: Any) -> Arrays:
    """Takes a latent cache's rows as they are."""
    q_lens = jnp.full(len(table), q_lens, jnp.int32)
    return Arrays(q.reshape(-1, *q.shape[-2:]), cache.rows, None, table, kv_lens, q_lens)


def contender(
    prepare: Callable[[Any], Arrays],
    unpack: Callable[[Any], Any] = lambda out: out,
    *,
    window: int | None = None,
) -> Contender | str:
    """Returns the column, or why there is none."""
    return column(functools.partial(_settings, window=window), prepare, unpack)


def latent_contender(
    case: Attention,
    prepare: Callable[[Any], Arrays],
    unpack: Callable[[Any], Any] = lambda out: out,
) -> Contender | str:
    """Returns the column of a case on a latent cache."""
    if case.scales:
        return "takes no FP8 latent with a scale for each token"
    if case.ds_mla:
        return "reads rows of 656 bytes only in sparse attention"

    def settings(arrays: Arrays) -> dict[str, pytorch.Planner]:
        plan = functools.partial(Batch(arrays, None).latent, case.value_size, case.options["scale"])
        return {f"{x.upper()}, MLA": functools.partial(plan, x) for x in ("fa2", "fa3")}

    return column(settings, prepare, unpack)


def sparse_latent_contender(
    case: Attention, prepare: Callable[[Any], tuple[Any, ...]]
) -> Contender | str:
    """Returns the column of a case on rows of 656 bytes: q, the pool, slots and lengths."""
    if case.heads[0] != 8:
        return "has a Hopper kernel for rows of 656 bytes only with 8 heads"

    def plan(q: Any, *_: Any) -> Callable[..., Any]:
        mla = importlib.import_module("flashinfer.mla")
        size = mla.get_sparse_mla_sm90_workspace_size_bytes(len(q), 1)
        workspace = q.new_empty(size, dtype=pytorch.load().uint8)
        options = {"sm_scale": case.options["scale"], "backend": "specialized"}
        return lambda x: mla.sparse_mla_decode_sm90(*x, workspace, **options)

    return column(lambda arrays: {"sparse MLA": functools.partial(plan, *arrays)}, prepare)


def expanded_contender(prepare: Callable[[Any], tuple[Any, ...]]) -> Contender | str:
    """Returns the column of one prompt whose dense q, k and v differ in size, and its length."""

    def plan(q: Any, k: Any, v: Any, lens: Any) -> Callable[..., Any]:
        batch = Batch(Arrays(q[0], None, None, None, lens, lens), None)
        kernel = batch.ragged(k.shape[2], k.shape[3], v.shape[3])
        return lambda dense: kernel(*(x[0] for x in dense[:3]))

    return column(lambda dense: {"FA3, contiguous": functools.partial(plan, *dense)}, prepare)


def column(settings: Callable[..., Any], *steps: Any) -> Contender | str:
    """Returns a column with the given settings, or why there is none."""
    why = pytorch.obstacle("flashinfer", "flashinfer-python")
    return why or Contender(settings, *steps, role="peer", in_pytorch=True)


Kernel = Callable[[Arrays], Any]


def _settings(arrays: Arrays, window: int | None) -> dict[str, pytorch.Planner]:
    batch = Batch(_view_fp8(arrays), window)
    plans: dict[str, Callable[[], Kernel]] = {"FA2": functools.partial(batch.paged, "fa2")}
    if batch.q_lens.max() <= 8:
        plans["FA2, unsplit"] = functools.partial(batch.paged, "fa2", disable_split_kv=True)
        for pages in batch.split_sizes():
            plan = functools.partial(batch.paged, "fa2", fixed_split_size=pages)
            plans[f"FA2, splits of {pages * batch.page_size}"] = plan
    if arrays.kv.dtype == arrays.q.dtype:
        if batch.q_lens.max() > 8:  # On shorter queries it has never been the fastest.
            plans["FA3"] = functools.partial(batch.paged, "fa3")
        if window is None:
            plans["persistent"] = batch.persistent
        if len(arrays.kv) == 1:
            plans["FA3, contiguous"] = batch.contiguous
        elif batch.page_size >= 16:
            plans |= {"fmha_v2": batch.fmha_v2} if batch.causal else {"XQA": batch.xqa}
    return dict(plans)


def _view_fp8(arrays: Arrays) -> Arrays:
    fp8 = pytorch.load().float8_e4m3fn
    return arrays._replace(kv=arrays.kv.view(fp8)) if arrays.kv.itemsize == 1 else arrays


@dataclasses.dataclass(frozen=True)
class Batch:
    """Plans one batch for each kernel."""

    arrays: Arrays
    window: int | None
    masked: bool = True

    @functools.cached_property
    def q_lens(self) -> np.ndarray:
        """Each request's queries, on the host."""
        return self.arrays.q_lens.cpu().numpy()

    @functools.cached_property
    def kv_lens(self) -> np.ndarray:
        """Each request's keys, on the host."""
        return self.arrays.kv_lens.cpu().numpy()

    @property
    def page_size(self) -> int:
        """Tokens per page."""
        return self.arrays.kv.shape[1 if self.arrays.kv.ndim == 3 else 2]

    @property
    def causal(self) -> bool:
        """Whether the queries need a mask."""
        return self.masked and bool(self.q_lens.max() > 1)

    @property
    def last_page_lens(self) -> Any:
        """The tokens in each request's last page."""
        return self._tensor((self.kv_lens - 1) % self.page_size + 1)

    def split_sizes(self) -> list[int]:
        """Returns the splits worth trying, in pages."""
        work, unit = int(self.kv_lens.sum()) * self.shape[1], max(self.page_size, 16)
        sizes = {-(-work // (blocks * unit)) * unit for blocks in _BLOCKS}
        return [size // self.page_size for size in sorted(sizes) if size < self.kv_lens.max()]

    def paged(self, backend: str, *, return_lse: bool = False, **splits: Any) -> Kernel:
        """Returns FA2 or FA3 on the pages."""
        wrapper = self.library.BatchPrefillWithPagedKVCacheWrapper(self.workspace, backend=backend)
        wrapper.plan(
            *self.page_lists(),
            self.last_page_lens,
            *self.shape,
            self.page_size,
            window_left=self._window_left,
            use_token_head_sf=self.arrays.scales is not None,
            **self._options | splits,
        )

        def run(x: Arrays) -> Any:
            scales = None if x.scales is None else x.scales.unbind(1)
            out = x.q.new_empty(x.q.shape)  # One that it made itself would be zeroed first.
            options = {"kv_cache_sf": scales, "return_lse": return_lse, "enable_pdl": True}
            return wrapper.run(x.q, _view_fp8(x).kv, out=out, **options)

        return run

    def contiguous(self) -> Kernel:
        """Returns FA3 on the pool's one page."""
        kernel = self.ragged(*self.shape[1:], self.shape[-1])
        return lambda x: kernel(x.q, *x.kv[0])

    def ragged(self, num_kv_heads: int, head_dim: int, value_dim: int) -> Callable[..., Any]:
        """Returns FA3 as a function of packed q, k and v."""
        wrapper = self.library.BatchPrefillWithRaggedKVCacheWrapper(self.workspace, backend="fa3")
        offsets = map(self._offsets, (self.q_lens, self.kv_lens))
        sizes = self.arrays.q.shape[1], num_kv_heads, head_dim, value_dim
        wrapper.plan(*offsets, *sizes, window_left=self._window_left, **self._options)
        return functools.partial(wrapper.run, enable_pdl=True)

    def latent(self, value_dim: int, scale: float, backend: str) -> Kernel:
        """Returns an MLA kernel."""
        mla = self.library.mla
        _, num_heads, width = self.arrays.q.shape
        wrapper = mla.BatchMLAPagedAttentionWrapper(self.workspace, backend=backend)
        wrapper.plan(
            metadata=mla.MLAPlanMetadata.csr(*self.page_lists(), self.arrays.kv_lens),
            num_heads=num_heads,
            head_dim_ckv=value_dim,
            head_dim_kpe=width - value_dim,
            page_size=self.page_size,
            sm_scale=scale,
            **self._options,
        )
        return lambda x: wrapper.run(query=x.q, kv_cache=x.kv)

    def persistent(self) -> Kernel:
        """Returns the kernel for mixed batches."""
        wrapper, lens = self.library.BatchAttention(), self.arrays.kv_lens
        sizes = *self.shape, self.shape[-1], self.page_size
        wrapper.plan(*self.page_lists(), lens, *sizes, **self._options)
        return lambda x: wrapper.run(x.q, x.kv)[0]

    def xqa(self) -> Kernel:
        """Returns TensorRT-LLM's decode kernel."""
        workspace = self.workspace.new_zeros(_WORKSPACE_BYTES)  # It holds counters.
        longest = int(self.kv_lens.max())
        return lambda x: self.library.decode.xqa_batch_decode_with_kv_cache(
            x.q, x.kv, workspace, x.page_table, x.kv_lens, longest, self._scale, enable_pdl=True
        )

    def fmha_v2(self) -> Kernel:
        """Returns its prefill kernel."""
        options = {
            "workspace_buffer": self.workspace,
            "max_q_len": int(self.q_lens.max()),
            "max_kv_len": int(self.kv_lens.max()),
            "bmm1_scale": self._scale,
            "bmm2_scale": 1.0,
            "batch_size": len(self.q_lens),
            "cum_seq_lens_q": self._offsets(self.q_lens),
            "cum_seq_lens_kv": self._offsets(self.kv_lens),
            "mask_mode": "sliding_window" if self.window else "causal",
            "window_left": self._window_left,
        }
        return lambda x: self.library.prefill.trtllm_fmha_v2_prefill(
            (x.q, x.kv), "Q_PAGED_KV_NHD", seq_lens=x.kv_lens, block_tables=x.page_table, **options
        )

    @property
    def library(self) -> Any:
        """The module."""
        return importlib.import_module("flashinfer")

    @property
    def shape(self) -> tuple[int, int, int]:
        """Query heads, KV heads and their size."""
        return self.arrays.q.shape[1], *self.arrays.kv.shape[3:]

    @property
    def _scale(self) -> float:
        return self.shape[-1] ** -0.5

    @property
    def _window_left(self) -> int:
        return (self.window or 0) - 1

    @property
    def _options(self) -> dict[str, Any]:
        q, kv = self.arrays[:2]
        kv_dtype = q.dtype if kv is None else kv.dtype
        return {"causal": self.causal, "q_data_type": q.dtype, "kv_data_type": kv_dtype}

    def page_lists(self) -> tuple[Any, Any, Any]:
        """Returns the offsets of each request's queries and pages, and the pages."""
        table, pages = self.arrays.page_table.cpu().numpy(), -(-self.kv_lens // self.page_size)
        used = table[np.arange(table.shape[1]) < pages[:, None]]
        return self._offsets(self.q_lens), self._offsets(pages), self._tensor(used)

    @functools.cached_property
    def workspace(self) -> Any:
        """The kernels' scratch memory."""
        return self.arrays.q.new_empty(_WORKSPACE_BYTES, dtype=pytorch.load().uint8)

    def _offsets(self, sizes: np.ndarray) -> Any:
        return self._tensor(np.cumsum([0, *sizes]))

    def _tensor(self, integers: np.ndarray) -> Any:
        return self.arrays.kv_lens.new_tensor(integers)
