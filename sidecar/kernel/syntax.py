"""Both kernels validate and measure users' patterns with RE2, so that they refuse the same ones."""

import functools
import re
from typing import Any

import re2

_SIZES = [1 << power for power in range(18, 25)]  # from 256 KiB to 16 MiB
_PROGRAM_SHARE = 16  # RE2's program may take one part in this many. The rest is for caches, or Rust's larger automata.
_TOO_LARGE = "pattern too large"  # RE2's own words
_UNICODE_CLASS, _COUNT = re.compile(r"\\[pP]"), re.compile(r"\{(?:[0-9]+,)?(1000|[0-9]{1,3}),?\}")


def compile_re2(pattern: str, max_bytes: int) -> Any:
    """Compile a pattern for searching bytes. An invalid pattern raises ValueError with the cause."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = max_bytes
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    finally:
        re2.purge()  # Its cache would keep patterns that no rule uses any more.


def _parsing_bytes(pattern: str) -> int:
    """Neither engine limits the memory for parsing, in which it expands each Unicode class and each count."""
    counts = sum(map(int, _COUNT.findall(pattern)))
    return 256 * len(pattern) + 128 * counts + (64 << 10) * len(_UNICODE_CLASS.findall(pattern))


@functools.lru_cache(maxsize=64)
def pattern_size(pattern: str) -> int:
    """The memory to allow a pattern, with its caches. One that is invalid or too large raises ValueError."""
    least = _parsing_bytes(pattern)
    for size in (size for size in _SIZES if size >= least):
        try:
            compile_re2(pattern, size // _PROGRAM_SHARE)
        except ValueError as error:
            if not str(error).startswith(_TOO_LARGE):
                raise ValueError(
                    f"not a pattern in RE2's syntax, which has no look-around or back-reference: {error}"
                ) from None
        else:
            return size
    raise ValueError(f"the pattern needs more than {_SIZES[-1] >> 20} MiB; shorten it, or write + for a large count")
