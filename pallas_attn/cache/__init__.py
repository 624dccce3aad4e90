"""The paged caches: their layouts, where tokens go, and who holds each page."""

from pallas_attn.cache.allocator import PageAllocator
from pallas_attn.cache.latent import LatentCache
from pallas_attn.cache.paged import PagedKVCache

__all__ = ["LatentCache", "PageAllocator", "PagedKVCache"]

# Pickles hold this path, wherever the classes are defined.
LatentCache.__module__ = __name__
PageAllocator.__module__ = __name__
PagedKVCache.__module__ = __name__
