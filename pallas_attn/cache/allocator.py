"""A page allocator that runs on the device."""

import dataclasses
import json

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_attn.core import boundary, checks
from pallas_attn.core.integers import within

_ROWS_AT_ONCE = 128  # Their turns are one launch.
_MOST_UNROLLED = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PageAllocator:
    """A page table, and the number of rows that hold each page. Make one with `empty`.

    It is a pytree, and its methods are pure functions that run under `jax.jit` with no host read.
    Rows are served in order. One that does not fit is left as it was, and later ones still get
    their turn.

    Attributes:
      table: int32 `[B, max_pages]`, the page table. An entry with no page is -1.
      page_size: Tokens per page. It is static.
    """

    table: jax.Array
    _holders: jax.Array  # [num_pages]
    _columns: jax.Array  # [B]: how far each row has reserved, with any pages since released.
    page_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(
        cls, num_pages: int, page_size: int, num_rows: int, max_pages: int
    ) -> "PageAllocator":
        """Returns an allocator whose pages are all free.

        Args:
          num_pages: The pages of the cache.
          page_size: Tokens per page.
          num_rows: B, the rows of the table.
          max_pages: The most pages that one row can span.

        >>> import pallas_attn as pa
        >>> pages, ok = pa.PageAllocator.empty(4, 16, 3, 3).reserve([20, 48, 1])
        >>> pages.table.tolist(), ok.tolist(), int(pages.num_free)
        ([[0, 1, -1], [-1, -1, -1], [2, -1, -1]], [True, False, True], 1)
        """
        num_pages = checks.count("num_pages", num_pages)
        page_size = checks.count("page_size", page_size)
        shape = checks.count("num_rows", num_rows), checks.count("max_pages", max_pages)
        if num_pages * page_size > checks.INT32_MAX:
            raise ValueError(
                f"num_pages * page_size must be at most {checks.INT32_MAX}, as slots are int32, "
                f"got {num_pages} * {page_size}."
            )
        holders, columns = (jnp.zeros(size, jnp.int32) for size in (num_pages, shape[0]))
        return cls(jnp.full(shape, -1, jnp.int32), holders, columns, page_size)

    @property
    def num_free(self) -> jax.Array:
        """An int32 scalar: the pages that no row holds."""
        return (self._holders == 0).sum(dtype=jnp.int32)

    def reserve(self, kv_lens: ArrayLike) -> tuple["PageAllocator", jax.Array]:
        """Gives each row pages for so many tokens. It never takes any away.

        Args:
          kv_lens: `[B]` lengths that count the tokens about to be written.

        Returns:
          The allocator, and `ok [B]`. That is false for a row that needs more pages than are free,
          or than the table has columns.

        >>> import pallas_attn as pa
        >>> pages, _ = pa.PageAllocator.empty(4, 16, 1, 3).reserve([16])
        >>> pages.reserve([17])[0].table.tolist()
        [[0, 1, -1]]
        """
        return boundary.call(_reserve, None, self, self._per_row("kv_lens", kv_lens))

    def fork(
        self, parents: ArrayLike, kv_lens: ArrayLike
    ) -> tuple["PageAllocator", jax.Array, jax.Array, jax.Array]:
        """Has row b give up its pages, and take the first `kv_lens[b]` tokens of row `parents[b]`.

        Full pages are shared. A part-filled one is to be copied, into a page that was free before
        this call. Every row sees its parent as it was before this call, so rows can swap places.

        Args:
          parents: `[B]` rows. A row with a negative parent is left alone.
          kv_lens: `[B]`, the tokens to take. A negative one also leaves its row alone.

        Returns:
          The allocator, `src` and `dst` for `copy_slots`, and `ok [B]`. That is false for a row
          that finds no page for its copy, or whose parent does not exist or lacks those tokens.

        >>> import pallas_attn as pa
        >>> pages, _ = pa.PageAllocator.empty(8, 2, 2, 2).reserve([3, 0])
        >>> pages, src, dst, ok = pages.fork([-1, 0], [0, 3])
        >>> pages.table.tolist(), src.tolist(), dst.tolist()
        ([[0, 1], [0, 2]], [-1, -1, 2, -1], [-1, -1, 4, -1])
        """
        rows = self._per_row("parents", parents), self._per_row("kv_lens", kv_lens)
        return boundary.call(_fork, None, self, *rows)

    def release(self, rows: ArrayLike, *, before: ArrayLike | None = None) -> "PageAllocator":
        """Has some rows give up their pages. A page is free once no row holds it.

        Args:
          rows: `[B]` booleans.
          before: `[B]` positions. With them, a row gives up only the pages that lie wholly left of
            its position, as under a sliding window. `reserve` does not replace those.

        >>> import pallas_attn as pa
        >>> pages, _ = pa.PageAllocator.empty(4, 16, 1, 3).reserve([40])
        >>> pages.release([True], before=[31]).table.tolist()
        [[-1, 1, 2]]
        """
        chosen = checks.booleans(
            "rows", rows, fix="For a list of indices, pass jnp.isin(jnp.arange(B), indices)"
        )
        checks.shape("rows", chosen, (len(self.table),), why="one for each row of the table")
        positions = None if before is None else self._per_row("before", before)
        return boundary.call(_release, None, self, chosen, positions)

    def _per_row(self, name: str, value: ArrayLike) -> jax.Array:
        return checks.integers(name, value, (len(self.table),), why="one for each row of the table")


# Exported programs store this name and the page size, so neither may change.
jax.export.register_pytree_node_serialization(
    PageAllocator,
    serialized_name="pallas_attn.PageAllocator",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
)


def _reserve(_: None, pages: PageAllocator, kv_lens: jax.Array) -> tuple[PageAllocator, jax.Array]:
    width = pages.table.shape[1]
    wanted = jnp.maximum(_pages_for(kv_lens, pages.page_size), pages._columns)
    needs = jnp.where(wanted <= width, wanted - pages._columns, checks.INT32_MAX)
    ok, first, taken, holders = _take(pages._holders, needs)
    columns = jnp.where(ok, wanted, pages._columns)

    index = jnp.arange(width)
    is_new = within(index, pages._columns[:, None], columns[:, None])
    new = taken[jnp.where(is_new, (first - pages._columns)[:, None] + index, 0)]
    table = jnp.where(is_new, new, pages.table)
    return PageAllocator(table, holders, columns, pages.page_size), ok


def _fork(
    _: None, pages: PageAllocator, parents: jax.Array, kv_lens: jax.Array
) -> tuple[PageAllocator, jax.Array, jax.Array, jax.Array]:
    size, width = pages.table.shape
    page_size = pages.page_size
    asks = (parents >= 0) & (kv_lens >= 0)
    full, rest = divmod(jnp.where(asks, kv_lens, 0), page_size)
    columns = full + (rest > 0)
    original = pages.table[parents, full]
    exists = (
        (parents < size) & (columns <= pages._columns[parents]) & ((rest == 0) | (original >= 0))
    )
    needs = jnp.where(asks & ~exists, checks.INT32_MAX, rest > 0)
    ok, first, taken, holders = _take(pages._holders, needs)
    forks = asks & ok
    copies = forks & (rest > 0)
    copy = jnp.where(copies, taken[first], -1)

    index = jnp.arange(width)
    shared = jnp.where(forks[:, None] & (index < full[:, None]), pages.table[parents], -1)
    holders = _count(holders, shared, 1)
    holders = _count(holders, jnp.where(forks[:, None], pages.table, -1), -1)
    new_rows = jnp.where(index == full[:, None], copy[:, None], shared)
    table = jnp.where(forks[:, None], new_rows, pages.table)
    pages = PageAllocator(table, holders, jnp.where(forks, columns, pages._columns), page_size)

    offsets = jnp.arange(page_size)
    moves = copies[:, None] & (offsets < rest[:, None])
    src, dst = (jnp.where(moves, x[:, None] * page_size + offsets, -1) for x in (original, copy))
    return pages, src.ravel(), dst.ravel(), ok


def _release(
    _: None, pages: PageAllocator, rows: jax.Array, before: jax.Array | None
) -> PageAllocator:
    leaves = rows[:, None]
    columns = pages._columns
    if before is None:
        columns = jnp.where(rows, 0, columns)
    else:
        leaves &= jnp.arange(pages.table.shape[1]) < (before // pages.page_size)[:, None]
    holders = _count(pages._holders, jnp.where(leaves, pages.table, -1), -1)
    return PageAllocator(jnp.where(leaves, -1, pages.table), holders, columns, pages.page_size)


def _pages_for(tokens: jax.Array, page_size: int) -> jax.Array:
    return (jnp.maximum(tokens, 0) - 1) // page_size + 1


def _count(holders: jax.Array, table: jax.Array, change: int) -> jax.Array:
    """Changes the count of every page that a table names."""
    return holders.at[table].add(change, mode="drop", wrap_negative_indices=False)


def _take(holders: jax.Array, needs: jax.Array) -> tuple[jax.Array, ...]:
    """Deals the free pages out, lowest first, to rows that need so many.

    Returns whether each row was served, where its pages start in the list of free ones, that list,
    and the new counts.
    """
    is_free = holders == 0
    number = jnp.cumsum(is_free) - 1
    num_free = number[-1] + 1
    found, left = _serve_in_order(num_free, needs)
    pages = jnp.arange(len(holders))
    free = pages.at[jnp.where(is_free, number, len(holders))].set(pages, mode="drop")
    holders = jnp.where(is_free & (number < num_free - left), 1, holders)
    return needs <= found, num_free - found, free, holders


def _serve_in_order(num_free: jax.Array, needs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the pages that are left at each row's turn, and at the end.

    A running sum cannot skip the rows that do not fit, and the host would have to follow a loop
    that depends on them. So in a block of rows, each replays the turns before its own.
    """
    size = min(len(needs), _ROWS_AT_ONCE)
    blocks = jnp.pad(needs, (0, -len(needs) % size)).reshape(-1, size, 1).astype(jnp.uint32)
    is_earlier = jnp.arange(size)[:, None] < jnp.arange(size + 1)
    # Fused into the turns, this would take XLA ten times as long to compile.
    earlier_needs = lax.optimization_barrier(jnp.where(is_earlier, blocks, 0))

    def serve(left: jax.Array, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        found = jnp.full(size + 1, left)
        for need in jnp.unstack(block):
            found = jnp.minimum(found, found - need)  # One that does not fit wraps around.
        return found[-1], found[:-1]

    unroll = min(len(blocks), _MOST_UNROLLED)
    left, found = lax.scan(serve, num_free.astype(jnp.uint32), earlier_needs, unroll=unroll)
    return found.ravel()[: len(needs)].astype(jnp.int32), left.astype(jnp.int32)
