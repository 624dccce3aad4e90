"""A page allocator that lets requests share the pages of a common prefix."""

import collections
import hashlib
from collections.abc import Sequence


def prefix_keys(tokens: Sequence[int], page_size: int) -> list[bytes]:
    """Names each full page by all the tokens up to its end, since its keys depend on them all."""
    digest, keys = hashlib.sha256(), []
    for stop in range(page_size, len(tokens) + 1, page_size):
        digest.update(repr(tokens[stop - page_size : stop]).encode())
        keys.append(digest.digest())
    return keys


class Allocator:
    """Counts each page's users. A free page keeps its contents on offer until it is reused."""

    def __init__(self, num_pages: int) -> None:
        self._users = [0] * num_pages
        self._free = collections.OrderedDict.fromkeys(range(num_pages))  # Longest unused first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        """The number of pages that no request uses."""
        return len(self._free)

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """Returns the pages of the longest prefix that is on offer."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def take(self, shared: list[int], count: int) -> list[int] | None:
        """Returns `count` pages that start with `shared`, or None if too few are free."""
        if count - sum(self._users[page] > 0 for page in shared) > len(self._free):
            return None
        for page in shared:
            self._free.pop(page, None)
        new = [self._free.popitem(last=False)[0] for _ in range(count - len(shared))]
        for page in new:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
        for page in shared + new:
            self._users[page] += 1
        return shared + new

    def offer(self, key: bytes, page: int) -> None:
        """Lets later requests share a full page. No one may write to it again."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def release(self, pages: list[int]) -> None:
        """Gives pages back. The last go first, since a prefix is of no use without its start."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
