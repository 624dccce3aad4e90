"""The paged caches: their layouts, and where tokens go."""

from pallas_attn.cache.latent import LatentCache
from pallas_attn.cache.paged import PagedKVCache

__all__ = ["LatentCache", "PagedKVCache"]

# Pickles hold this path, wherever the classes are defined.
LatentCache.__module__ = __name__
PagedKVCache.__module__ = __name__
