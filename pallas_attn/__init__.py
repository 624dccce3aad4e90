"""GPU inference attention for JAX, as jittable pure functions.

The names listed here and in `compat` are the whole public API. Every other submodule is private.
"""

from pallas_attn import compat
from pallas_attn.append import append_kv, token_positions, token_slots
from pallas_attn.backends import FallbackWarning
from pallas_attn.cache import PagedKVCache
from pallas_attn.context_parallel import context_parallel_decode, context_parallel_slots
from pallas_attn.debug import check_offsets, check_page_table, check_slots, check_state_indices
from pallas_attn.decode.api import paged_decode
from pallas_attn.decode.plan import DecodePlan, plan_decode
from pallas_attn.kda.api import kda_decode, kda_packed_decode, kda_prefill
from pallas_attn.merge.api import merge_states
from pallas_attn.prefill.api import paged_prefill, prefill
from pallas_attn.sparse.api import sparse_decode

__version__ = "0.1.0"

__all__ = [
    "DecodePlan",
    "FallbackWarning",
    "PagedKVCache",
    "append_kv",
    "check_offsets",
    "check_page_table",
    "check_slots",
    "check_state_indices",
    "compat",
    "context_parallel_decode",
    "context_parallel_slots",
    "kda_decode",
    "kda_packed_decode",
    "kda_prefill",
    "merge_states",
    "paged_decode",
    "paged_prefill",
    "plan_decode",
    "prefill",
    "sparse_decode",
    "token_positions",
    "token_slots",
]
