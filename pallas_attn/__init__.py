"""GPU inference attention for JAX, as jittable pure functions.

The names listed here and in `compat` are the whole public API. Every other submodule is private.
"""

from pallas_attn import compat
from pallas_attn.cache import LatentCache, PageAllocator, PagedKVCache
from pallas_attn.cache.access import copy_slots, read_kv
from pallas_attn.cache.slots import token_positions, token_slots
from pallas_attn.context_parallel import context_parallel_decode, context_parallel_slots
from pallas_attn.core.backends import FallbackWarning
from pallas_attn.debug import check_offsets, check_page_table, check_slots, check_state_indices
from pallas_attn.ops.append.api import append_kv, append_latent
from pallas_attn.ops.conv.api import causal_conv
from pallas_attn.ops.decode.api import paged_decode
from pallas_attn.ops.decode.plan import DecodePlan, plan_decode
from pallas_attn.ops.decode.sparse_api import sparse_decode
from pallas_attn.ops.kda.api import kda_decode, kda_packed_decode
from pallas_attn.ops.kda.prefill_api import kda_packed_prefill, kda_prefill
from pallas_attn.ops.merge.api import merge_states
from pallas_attn.ops.prefill.api import paged_prefill, prefill
from pallas_attn.ops.select.api import select_tokens

__version__ = "0.1.0"

__all__ = [
    "DecodePlan",
    "FallbackWarning",
    "LatentCache",
    "PageAllocator",
    "PagedKVCache",
    "append_kv",
    "append_latent",
    "causal_conv",
    "check_offsets",
    "check_page_table",
    "check_slots",
    "check_state_indices",
    "compat",
    "context_parallel_decode",
    "context_parallel_slots",
    "copy_slots",
    "kda_decode",
    "kda_packed_decode",
    "kda_packed_prefill",
    "kda_prefill",
    "merge_states",
    "paged_decode",
    "paged_prefill",
    "plan_decode",
    "prefill",
    "read_kv",
    "select_tokens",
    "sparse_decode",
    "token_positions",
    "token_slots",
]
