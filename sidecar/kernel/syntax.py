"""The syntax of users' patterns. RE2 is the judge of it for both kernels."""

from typing import Any

import re2


def compile_re2(pattern: str) -> Any:
    """The pattern, for searching bytes. Raises ValueError, with the cause, if it is not one."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
