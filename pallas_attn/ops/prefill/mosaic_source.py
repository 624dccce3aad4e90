"""Where Mosaic prefill's tiles come from: a paged cache, or contiguous keys and values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_attn.attention.call import Operands, Options
from pallas_attn.cache.pools import Pools
from pallas_attn.ops.prefill.mosaic_config import MosaicPrefillConfig
from pallas_attn.parts.mosaic import contiguous, pages
from pallas_attn.parts.mosaic.contiguous import ContiguousSource
from pallas_attn.parts.mosaic.pages import PageSource
from pallas_attn.parts.mosaic.stream import Stream, StreamBuffers, cut_into_slabs


class DeclaredSource(NamedTuple):
    """What a launch needs of a source. Inside the kernel, `open` takes the references to both."""

    cache: Pools
    buffers: StreamBuffers
    open: Callable[[Operands, StreamBuffers], PageSource]


def declare_source(
    options: Options, operands: Operands, config: MosaicPrefillConfig, *, aligned: bool
) -> DeclaredSource:
    """`aligned` says that 8 divides the first row of each request's contiguous keys."""
    spec = options.spec
    cache = pages.as_copied(spec, operands.cache)
    paged = operands.page_table is not None
    needs_views = not (paged or aligned or options.target.interpret)
    if not paged:
        spec = contiguous.cut_into_copies(spec, config.stored_keys, aligned=aligned)
    alignment = config.alignment if paged else None  # Contiguous keys need only one copy.
    slabs = cut_into_slabs(spec, wide=config.wide)
    buffers = pages.declare(
        spec,
        cache,
        slabs,
        config.stored_keys,
        num_stages=config.num_stages,
        converted_stages=config.converted_stages,
        consumers=config.num_consumers,
        alignment=alignment,
    )
    if needs_views:
        cache, buffers = contiguous.add_views(spec, cache, slabs, buffers)

    def open_source(refs: Operands, buffers: StreamBuffers) -> PageSource:
        layer = tuple(ref[()] for ref in refs.layer)
        buffers, views = contiguous.take_views(buffers) if needs_views else (buffers, None)
        stream = Stream(
            slabs,
            buffers,
            shares_tiles=not config.wide,
            alignment=alignment,
            spare_keys=config.stored_keys - config.block_kv,
        )
        head: Any = None  # Each split has its own.
        fields = spec, refs.cache, refs.page_table, layer, head, stream
        return PageSource(*fields) if paged else ContiguousSource(*fields, views=views)

    return DeclaredSource(cache, buffers, open_source)
