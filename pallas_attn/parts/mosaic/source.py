"""What every source of a stream knows: the head of a cache that it reads, and its scales."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools, scale_of
from pallas_attn.parts.mosaic.stream import Stream


@dataclasses.dataclass(frozen=True)
class TileSource:
    """One KV head of a cache, from which a producer fills a stream."""

    spec: CacheSpec
    pools_gmem: Pools
    table_gmem: Any
    layer: tuple[jax.Array, ...]
    head: jax.Array
    stream: Stream

    @property
    def _layer_index(self) -> tuple[jax.Array, ...]:
        return tuple(jnp.clip(x, 0, (self.spec.num_layers or 1) - 1) for x in self.layer)

    def close(self, steps: jax.Array) -> None:
        """Producer: ends the kernel, after so many tiles."""
        for ring in self.stream.buffers.loaded:
            ring.close(steps)

    def head_scale(self, side: Side) -> jax.Array | float:
        """Returns the scale that all of this head's tokens share."""
        scale = scale_of(self.pools_gmem, side)
        if scale is None or self.spec.per_token(scale):
            return 1.0
        return scale[self.spec.scale_index(scale, self._layer_index, self.head)]

    def score_scale(self, static: float, traced_gmem: Any) -> jax.Array | float:
        """Returns the call's scale times the one that all of this head's keys share."""
        scale = static * self.head_scale("k")
        return scale if traced_gmem is None else scale * traced_gmem[()]

    def had_bad_page(self, first: jax.Array, last: jax.Array) -> jax.Array:
        """Consumer: says whether the layer was bad, or a page in these steps, just taken."""
        bad_page = self._missed_a_page(first, last)
        for given, used in zip(self.layer, self._layer_index, strict=True):
            bad_page |= given != used
        return bad_page

    def _missed_a_page(self, first: jax.Array, last: jax.Array) -> jax.Array:
        return jnp.bool_(False)
