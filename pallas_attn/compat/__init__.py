"""Other libraries' signatures and formats, as thin adapters over pallas_attn."""

from pallas_attn.compat.flashinfer import (
    from_flashinfer_lse,
    from_flashinfer_page_table,
    to_flashinfer_lse,
    to_flashinfer_page_table,
)
from pallas_attn.compat.flax import flax_attention
from pallas_attn.compat.pallas_ops import (
    gpu_paged_attention,
    ragged_paged_attention,
    tpu_paged_attention,
)
from pallas_attn.compat.ragged_v3 import ragged_paged_attention_v3

__all__ = [
    "flax_attention",
    "from_flashinfer_lse",
    "from_flashinfer_page_table",
    "gpu_paged_attention",
    "ragged_paged_attention",
    "ragged_paged_attention_v3",
    "to_flashinfer_lse",
    "to_flashinfer_page_table",
    "tpu_paged_attention",
]
