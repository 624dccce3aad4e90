"""Float64 NumPy oracles: the definition of every operation. They share no code with the library."""

from reference.attention import attend_request, attention, merge_states, paged_decode
from reference.cache import Pool, from_layout, to_layout

__all__ = [
    "Pool",
    "attend_request",
    "attention",
    "from_layout",
    "merge_states",
    "paged_decode",
    "to_layout",
]
