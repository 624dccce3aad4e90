"""A page allocator in plain Python, which serves one row after another."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass
class Allocator:
    """Each row lists its pages, with -1 for those that a window has released."""

    num_pages: int
    page_size: int
    max_pages: int
    rows: list[list[int]]

    @property
    def table(self) -> list[list[int]]:
        """The rows, padded with -1."""
        return [row + [-1] * (self.max_pages - len(row)) for row in self.rows]

    @property
    def free(self) -> list[int]:
        """The pages that no row holds, lowest first."""
        return sorted(set(range(self.num_pages)).difference(*self.rows))

    def reserve(self, kv_lens: Sequence[int]) -> list[bool]:
        """Returns which rows have their pages."""
        served = []
        for row, kv_len in zip(self.rows, kv_lens, strict=True):
            wanted = -(-kv_len // self.page_size)
            need = max(wanted - len(row), 0)
            served.append(wanted <= self.max_pages and need <= len(self.free))
            if served[-1]:
                row += self.free[:need]
        return served

    def fork(
        self, parents: Sequence[int], kv_lens: Sequence[int]
    ) -> tuple[list[tuple[int, int]], list[bool]]:
        """Returns the pairs of slots to copy, and which rows did not fail."""
        before = list(self.rows)
        free = self.free
        moves = []
        served = []
        for number, (parent, kv_len) in enumerate(zip(parents, kv_lens, strict=True)):
            if parent < 0 or kv_len < 0:
                served.append(True)
                continue
            full, rest = divmod(kv_len, self.page_size)
            exists = parent < len(before) and kv_len <= len(before[parent]) * self.page_size
            served.append(exists and (not rest or (before[parent][full] >= 0 and bool(free))))
            if not served[-1]:
                continue
            self.rows[number] = before[parent][:full]
            if rest:
                pages = before[parent][full], free.pop(0)
                self.rows[number].append(pages[1])
                src, dst = (page * self.page_size for page in pages)
                moves += [(src + i, dst + i) for i in range(rest)]
        return moves, served

    def release(self, rows: Sequence[bool], before: Sequence[int] | None = None) -> None:
        """Empties the chosen rows, or takes their pages left of a position."""
        for number, row in enumerate(self.rows):
            if not rows[number]:
                continue
            if before is None:
                row.clear()
                continue
            for column in range(len(row)):
                if (column + 1) * self.page_size <= before[number]:
                    row[column] = -1
