"""Writing records to standard output."""

import os

from sidecar.errors import SidecarError


def write_out(data: bytes) -> None:
    """Raises BrokenPipeError if the reader has gone."""
    left = memoryview(data)
    try:
        while left:
            left = left[os.write(1, left) :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SidecarError(f"cannot write the output: {error.strerror}") from None
