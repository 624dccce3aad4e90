"""What every source of keys knows: the head of a cache that it reads, and its scales."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools, pool_of, scale_of
from pallas_attn.parts.mosaic.lookup import Lookup, Places
from pallas_attn.parts.mosaic.stream import Stream


@dataclasses.dataclass(frozen=True)
class KeySource:
    """One KV head of a cache."""

    spec: CacheSpec
    pools_gmem: Pools
    table_gmem: Any
    layer: tuple[jax.Array, ...]
    head: Any

    @property
    def _layer_index(self) -> tuple[jax.Array, ...]:
        return tuple(jnp.clip(x, 0, (self.spec.num_layers or 1) - 1) for x in self.layer)

    def head_scale(self, side: Side) -> jax.Array | float:
        """Returns the scale that all of this head's tokens share."""
        scale = scale_of(self.pools_gmem, side)
        if scale is None or self.spec.per_token(scale):
            return 1.0
        return scale[self.spec.scale_index(scale, self._layer_index, self.head)]

    def lookup(
        self, request: jax.Array, layout: Any, indices_gmem: Any = None, *, interpret: bool
    ) -> Lookup:
        """Returns what finds a request's keys one by one. The request need not exist."""
        safe = jnp.clip(request, 0, self.table_gmem.shape[0] - 1)
        return Lookup(
            spec=self.spec,
            pages_gmem=self.table_gmem.at[safe],
            indices_gmem=indices_gmem,
            exists=safe == request,
            layout=layout,
            interpret=interpret,
        )

    def rows(self, places: Places, side: Side) -> tuple[Any, jax.Array]:
        """Returns the pool that holds `side`, and the keys' numbers among all of its rows."""
        place = sum(self._layer_index), places.page, places.token, self.head
        return pool_of(self.pools_gmem, side), self.spec.row_number(side, *place)

    def token_scales(self, places: Places, side: Side) -> tuple[Any, jax.Array]:
        """Returns the same for their per-token scales."""
        place = sum(self._layer_index), places.page, places.token, self.head
        return scale_of(self.pools_gmem, side), self.spec.scale_number(*place)


@dataclasses.dataclass(frozen=True)
class TileSource(KeySource):
    """One from which a producer fills a stream."""

    stream: Stream

    def close(self, steps: jax.Array) -> None:
        """Producer: ends the kernel, after so many tiles."""
        for ring in self.stream.buffers.loaded:
            ring.close(steps)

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
