"""Settings for glibc's allocator, without which page faults take about a third of the CPU."""

import ctypes
import os
import platform

# mallopt's number for each setting, our value, and the environment variable that a user may set instead.
_SETTINGS = (
    (-1, 8 << 20, "MALLOC_TRIM_THRESHOLD_"),  # Keep freed memory for the next chunk.
    (-3, 4 << 20, "MALLOC_MMAP_THRESHOLD_"),  # Allocate chunks from that memory, not with mmap.
    (-8, 1, "MALLOC_ARENA_MAX"),  # Use one arena, not one for each of gRPC's threads.
)


def tune() -> None:
    """Call before any thread starts. With another C library it does nothing."""
    if platform.libc_ver()[0] == "glibc":
        for number, value, variable in _SETTINGS:
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(number, value)
