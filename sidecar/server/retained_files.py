"""Serves the retain folder to `sidecar web`, so that a search finds what is not uploaded yet, and runs elsewhere."""

import asyncio
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import msgspec
from aiohttp import web
from cachetools import TTLCache

from sidecar.state.retained.places import Folder

MOST_BYTES = 1 << 20  # in one answer

_MOST_OPEN, _OPEN_SECONDS = 32, 30


class RetainedFiles:
    """A file stays open for a while after a read, so that its reader can go on when it is renamed or uploaded.

    A file that loses a tenant's records keeps its key, so readers also give the `length` that they listed.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "retained-files")  # so that no reader takes a thread that delivery needs
        self._open: TTLCache[object, IO[bytes]] = TTLCache(_MOST_OPEN, _OPEN_SECONDS)  # only that thread uses it

    async def answer(self, root: Path, query: Mapping[str, str]) -> web.Response:
        loop, key = asyncio.get_running_loop(), query.get("key", "")
        if key.startswith("/") or any(part.startswith(".") for part in key.split("/")):
            return web.Response(status=400, text="that is not a key\n")
        loop.call_later(2 * _OPEN_SECONDS, self._thread.submit, self._open.expire)
        try:
            return web.Response(body=await loop.run_in_executor(self._thread, self._read, Folder(root), key, query))
        except ValueError:
            return web.Response(status=400, text=f"give list, or give key, start and a size of at most {MOST_BYTES}\n")
        except FileNotFoundError:
            return web.Response(status=410, text="it has gone\n")
        except OSError as error:
            return web.Response(status=500, text=f"{error.strerror}\n")

    def _read(self, folder: Folder, key: str, query: Mapping[str, str]) -> bytes:
        match query.get("list"):
            case "files":
                return msgspec.json.encode(folder.files())
            case "folders" if not key or key.endswith("/"):
                return msgspec.json.encode(folder.folders(key))
            case "objects" if not key or key.endswith("/"):
                return msgspec.json.encode(list(folder.objects(key)))
        start, size = query.get("start", ""), query.get("size", "")
        if not re.fullmatch("[0-9]{1,15} [0-9]{1,9}", f"{start} {size}") or int(size) > MOST_BYTES:
            raise ValueError
        version = key, query.get("length")
        file = self._open[version] = self._open.get(version) or folder.open(key, 0)
        return os.pread(file.fileno(), int(size), int(start))
