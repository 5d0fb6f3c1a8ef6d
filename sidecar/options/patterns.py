"""Compiles the patterns and masks of one configuration, or of one team's file, within a budget of memory."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sidecar import kernel
from sidecar.kernel.syntax import pattern_size

Source = TypeVar("Source", bound=Hashable)
Compiled = TypeVar("Compiled")


@dataclass
class _Budget:
    max_bytes: int
    used_bytes: int = 0
    counted: set[Hashable] = field(default_factory=set)
    compiled: dict[Hashable, Any] = field(default_factory=dict)


# Options compile their patterns in `__post_init__`, which takes no arguments.
_budget: ContextVar[_Budget | None] = ContextVar("pattern_budget", default=None)


@contextlib.contextmanager
def pattern_budget(max_bytes: int) -> Iterator[None]:
    token = _budget.set(_Budget(max_bytes))
    try:
        yield
    finally:
        _budget.reset(token)


def reserve(source: Hashable, size_bytes: int) -> None:
    """Counts what `source` compiles to against the budget, if there is one. Equal sources count once."""
    budget = _budget.get()
    if budget is None or source in budget.counted:
        return
    budget.counted.add(source)
    budget.used_bytes += size_bytes
    if budget.used_bytes > budget.max_bytes:
        raise ValueError(
            f"the patterns and masks up to here need more than {budget.max_bytes >> 20} MiB; "
            "use fewer or smaller ones, or join several patterns with |"
        )


def compile_once(source: Source, size_bytes: int, build: Callable[[Source], Compiled]) -> Compiled:
    """Returns `build(source)`. Within a budget, equal sources share one result."""
    budget = _budget.get()
    if budget is None:
        return build(source)
    if source not in budget.compiled:
        reserve(source, size_bytes)
        budget.compiled[source] = build(source)
    result: Compiled = budget.compiled[source]
    return result


def escaped(text: str) -> str:
    """A pattern that matches this text."""
    return re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", text)


def compile_pattern(pattern: str) -> kernel.Pattern:
    return compile_once(pattern, pattern_size(pattern), kernel.Pattern)
