"""Folding the sanitizer's log, which has a report for every byte or thread of a fault."""

import collections
import inspect
import re
from typing import NamedTuple

_HEADING = re.compile(r"=+ (\S.*?)(?: at __shared__.*)?$")
_PLACE = re.compile(r"=+  +(?:\w+ Thread .*? )?at (?:.* in )?([^+\s]+)")
_NO_REPORT = re.compile("COMPUTE-SANITIZER|SUMMARY|Target application returned an error")


class Finding(NamedTuple):
    what: str
    places: tuple[str, ...]  # Each is "file:line", or else a kernel's name.

    @property
    def is_harmless(self):
        """Whether it is the race of the producer's warps, which all store the same `bad_page`."""
        from pallas_attn.parts.mosaic.pages import PageSource

        source, first = inspect.getsourcelines(PageSource._load_share)
        own = {f"pages.py:{first + i}" for i in range(len(source))}
        return "hazard" in self.what and len(self.places) == 2 and own.issuperset(self.places)


def count_findings(log):
    """Returns how often the lines of a log report each finding."""
    return collections.Counter(x for x in _reports(log) if not _NO_REPORT.search(x.what))


def _reports(log):
    what, places = None, []
    for line in log:
        if heading := _HEADING.match(line):
            if what:
                yield Finding(what, tuple(places))
            what, places = heading[1], []
        elif place := _PLACE.match(line):
            places.append(place[1])
    if what:
        yield Finding(what, tuple(places))
