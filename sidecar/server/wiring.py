"""A listener named NAME under `listen` is the class `Listener` of the file NAME.py here.

Each file is imported only if it is used, which keeps an idle server small.
"""

import importlib
from typing import Protocol

from sidecar.chunk import Codec
from sidecar.net.runtime import Runtime


class Listener(Protocol):
    """It reads its options from the hub each time it needs them, so that a reload reaches it."""

    async def start(self) -> None: ...

    async def stop_accepting(self) -> None:
        """Take no new connection, but go on serving those that are open."""

    async def close(self) -> None: ...


def _module(name: str) -> str:
    return {"admin": "sidecar.server.admin", "grpc": "sidecar.net.inputs.process"}.get(
        name, f"sidecar.net.inputs.{name}"
    )


def listener(name: str, runtime: Runtime) -> Listener:
    made: Listener = importlib.import_module(_module(name)).Listener(runtime)
    return made


def codec(name: str) -> Codec:
    """A relay's file also has a `CODEC`, which can read its stored output with no server."""
    found: Codec = importlib.import_module(_module(name)).CODEC
    return found
