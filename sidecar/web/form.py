"""A search as it is written in a URL."""

from collections.abc import Iterable
from typing import Self
from urllib.parse import urlencode

from sidecar.offline.recall.query import Query, parse_query
from sidecar.times import iso_time
from sidecar.web.results import Bar

_SINGLE = ("since", "until", "trace")
NAMES = ("tenant", "grep", "where", "id", *_SINGLE)


class Form:
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        """A field that is left empty, or that is not ours, does not count. Nor do spaces around pasted text."""
        stripped = ((name, value.strip()) for name, value in pairs if name in NAMES)
        self.pairs = list(dict.fromkeys((name, value) for name, value in stripped if value))

    def query(self) -> Query:
        since, until, trace = (self.first(name) or None for name in _SINGLE)
        return parse_query(self.all("tenant"), since, until, self.all("id"), self.all("grep"), self.all("where"), trace)

    def all(self, name: str) -> list[str]:
        return [value for each, value in self.pairs if each == name]

    def first(self, name: str) -> str:
        return next(iter(self.all(name)), "")

    def others(self) -> list[tuple[str, str]]:
        """The values that have no field of their own on the page."""
        return [(name, value) for name in NAMES if name not in _SINGLE for value in self.all(name)[1:]]

    def link(self, **more: object) -> str:
        return "?" + urlencode([*self.pairs, *more.items()], safe=":", errors="replace")

    def replaced(self, **values: str) -> Self:
        return type(self)([*(pair for pair in self.pairs if pair[0] not in values), *values.items()])

    def added(self, name: str, value: str) -> Self:
        """Another tenant or id would widen the search, so it takes the place of those before."""
        return type(self)([*self.pairs, (name, value)]) if name == "where" else self.replaced(**{name: value})

    def without(self, name: str, value: str) -> Self:
        return type(self)(pair for pair in self.pairs if pair != (name, value))

    def narrowed(self, query: Query, bar: Bar) -> Self:
        """A time stands for all that starts with it, so the end needs no trailing nines."""
        since, until = iso_time(max(bar.since_ns, query.since_ns)), iso_time(min(bar.until_ns, query.until_ns))
        return self.replaced(since=since.replace(".000Z", "Z"), until=_short_end(until))


def _short_end(text: str) -> str:
    return text.replace(".999999999Z", "Z").replace("999999Z", "Z")
