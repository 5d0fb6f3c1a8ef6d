"""Both kernels validate users' patterns with RE2, so that they refuse the same ones."""

from typing import Any

import re2


def compile_re2(pattern: str) -> Any:
    """Compile a pattern for searching bytes. An invalid pattern raises ValueError with the cause."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
