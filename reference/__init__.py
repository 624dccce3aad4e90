"""Float64 NumPy oracles: the definition of every operation. They share no code with the library."""

from reference.attention import attend_request, attention, merge_states, paged_decode, sparse_decode
from reference.cache import Pool, from_layout, latent_values, to_latent, to_layout
from reference.kda import Gate, kda_decode, kda_prefill

__all__ = [
    "Gate",
    "Pool",
    "attend_request",
    "attention",
    "from_layout",
    "kda_decode",
    "kda_prefill",
    "latent_values",
    "merge_states",
    "paged_decode",
    "sparse_decode",
    "to_latent",
    "to_layout",
]
