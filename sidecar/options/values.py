"""The types of option values. Each `parse` accepts the usual ways to write one, or raises ValueError."""

import ipaddress
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in {
        "ns nanosecond nanoseconds": "1e-9",
        "us µs μs microsecond microseconds": "1e-6",
        "ms msec millisecond milliseconds": "1e-3",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
        "w week weeks": "604800",
    }.items()
    for name in names.split()
}


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    """The base of every group of options."""


def doc(text: str, **constraints: Any) -> msgspec.Meta:
    """Describes an option for docs/options.md and the JSON Schema."""
    return msgspec.Meta(description=text, **constraints)


def _spelled(value: object, wanted: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected {wanted}")
    return format(Decimal(str(value)), "f") if isinstance(value, float) else str(value).strip()


class Duration(int):
    """`500ms`, `5s`, `5 min`, `1h30m`, or a number of seconds."""

    @classmethod
    def parse(cls, value: object) -> Self:
        """The result is in nanoseconds."""
        wanted = "a duration such as 500ms, 5s, 5 min or 1h30m"
        text = _spelled(value, wanted)
        spelled = f"{text}s" if re.fullmatch(_NUMBER, text) else text.lower()
        part = rf"{_NUMBER}\s*([a-zµμ]+)[\s,]*"
        parts = re.findall(part, spelled) if re.fullmatch(f"(?:{part}){{1,8}}", spelled) else []
        if not parts or any(unit not in _SECONDS for _, unit in parts):
            raise ValueError(f'"{text}" is not {wanted}')
        total_ns = int(sum(Decimal(amount) * _SECONDS[unit] for amount, unit in parts) * 10**9)
        if not 0 < total_ns <= 3650 * 86400 * 10**9:
            raise ValueError(f'"{text}" must be more than zero and at most ten years')
        return cls(total_ns)

    @property
    def seconds(self) -> float:
        return self / 1e9

    def __str__(self) -> str:
        unit = next(unit for unit in ("h", "m", "s", "ms", "us", "ns") if not self % int(_SECONDS[unit] * 10**9))
        return f"{self // int(_SECONDS[unit] * 10**9)}{unit}"


class Size(int):
    """`10KB`, `16MiB`, `16Mi`, or a number of bytes. `KB` is 1,000 bytes and `KiB` 1,024."""

    @classmethod
    def parse(cls, value: object) -> Self:
        wanted = "a size such as 10KB, 16MiB or 16Mi"
        text = _spelled(value, wanted)
        found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?))?(?:b|bytes?)?", text.lower().replace("_", ""))
        # "1.000" is a thousand in some countries, and one in others.
        if not found or ("." in found[1] and not found[2]):
            raise ValueError(f'"{text}" is not {wanted}')
        size = int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
        if size >= 2**60:
            raise ValueError(f'"{text}" is too large')
        return cls(size)

    def __str__(self) -> str:
        units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "KB": 10**3, "B": 1}
        return next(f"{self // scale}{unit}" for unit, scale in units.items() if not self % scale)


Text = Annotated[str, msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]


def is_host(text: str) -> bool:
    """Whether `text` is valid as a host name or an IP address."""
    return bool(re.fullmatch(r"[\w:-]{1,63}(\.[\w-]{1,63})*\.?", text, re.ASCII))


class Address:
    """`host:port`, `[::1]:port`, `:port` for every interface, or `unix:/path`."""

    def __init__(self, host: str, port: int | None) -> None:
        self.host, self.port = host, port  # with no port, `host` is the path of a Unix socket

    @classmethod
    def parse(cls, value: object) -> Self:
        wanted = "an address such as 127.0.0.1:24224 or unix:/run/sidecar.sock"
        text = _spelled(value, wanted)
        if unix := re.fullmatch(r"unix:(?://)?([^\0]+)", text):
            if len(unix[1].encode()) > 107:
                raise ValueError("the path of a Unix socket is at most 107 bytes")
            return cls(unix[1], None)
        found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):(\d{1,5})", text, re.ASCII)
        if "://" in text:
            raise ValueError(
                f"expected {wanted}, not a URL; for https://HOST/PATH, write HOST:443 and set tls and path"
            )
        if not found or int(found[3]) > 65535:
            raise ValueError(f"expected {wanted}")
        if found[2] and not is_host(found[2]):
            raise ValueError(f'"{found[2]}" is not a host name')
        return cls(found[1] or found[2] or "0.0.0.0", int(found[3]))

    @property
    def is_local(self) -> bool:
        try:
            return self.port is None or self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def covers(self, other: "Address") -> bool:
        """Whether a listener on this address is sure to receive what is sent to `other`. Port 0 is any free port."""
        mine, theirs = ("127.0.0.1" if each.host == "localhost" else each.host for each in (self, other))
        return self.port == other.port != 0 and (mine == theirs or (mine, theirs) == ("0.0.0.0", "127.0.0.1"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class File:
    """The path of a file. The sidecar reads it with the configuration, and again whenever it changes."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.content = path, content

    @classmethod
    def parse(cls, value: object) -> Self:
        path = Path(os.path.expanduser(_spelled(value, "the path of a file")))
        try:
            return cls(path, path.read_bytes())
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and (self.path, self.content) == (other.path, other.content)

    def __hash__(self) -> int:
        return hash(self.path)

    def __str__(self) -> str:
        return str(self.path)
