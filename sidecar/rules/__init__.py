"""The rules. To add one, write NAME.py with its options in a class called Name, and add NAME to the list here."""

import functools
import importlib
import operator
from typing import TYPE_CHECKING

from sidecar.rules.base import RuleOptions

NAMES = ["condense", "deduplicate", "aggregate", "join", "fingerprint", "copy", "remove"]

if TYPE_CHECKING:
    AnyRule = RuleOptions
else:
    AnyRule = functools.reduce(
        operator.or_, (getattr(importlib.import_module(f"{__name__}.{name}"), name.title()) for name in NAMES)
    )
