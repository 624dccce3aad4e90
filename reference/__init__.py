"""Float64 NumPy oracles: the definition of every operation. They share no code with the library."""

from reference.append import append
from reference.attention import (
    attend_request,
    attention,
    merge_states,
    paged_decode,
    sparse_decode,
    visible_keys,
)
from reference.cache import Pool, from_layout, latent_values, to_latent, to_layout
from reference.conv import causal_conv
from reference.gradients import attention_gradients, merge_gradients
from reference.kda import Gate, kda
from reference.select import index_scores, top_k
from reference.states import Requests

__all__ = [
    "Gate",
    "Pool",
    "Requests",
    "append",
    "attend_request",
    "attention",
    "attention_gradients",
    "causal_conv",
    "from_layout",
    "index_scores",
    "kda",
    "latent_values",
    "merge_gradients",
    "merge_states",
    "paged_decode",
    "sparse_decode",
    "to_latent",
    "to_layout",
    "top_k",
    "visible_keys",
]
