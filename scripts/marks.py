"""Writing generated text into a page, between a pair of comments."""

import re


def fill(page: str, mark: str, text: str) -> str:
    """Returns `page` with `text` between `<!-- mark -->` and `<!-- end of mark -->`."""
    head, tail = re.split(rf"(?s)(?<=<!-- {mark} -->\n).*(?=<!-- end of {mark} -->)", page)
    return head + text + tail
