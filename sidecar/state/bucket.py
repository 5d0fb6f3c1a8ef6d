"""Stores, lists, reads and deletes objects in an S3-compatible bucket. Every call blocks.

The endpoint, the region and the credentials come from the usual AWS_ variables and files.
"""

import base64
import hashlib
import io
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from sidecar.errors import ConfigError, SidecarError

_URL = re.compile(r"s3://([\w.-]{1,255})(?:/([^\0-\x1f]*))?", re.ASCII | re.IGNORECASE)
_CLIENT_OPTIONS = {
    # With these three, a call to a dead or silent endpoint fails within 15 seconds.
    "connect_timeout": 5,
    "read_timeout": 5,
    "retries": {"mode": "standard", "total_max_attempts": 2},
    "max_pool_connections": 32,
    # Many S3-compatible servers refuse botocore's default checksum trailer. Uploads carry Content-MD5 instead.
    "request_checksum_calculation": "when_required",
}
_LEAST_READ_BYTES = 256 << 10  # a request costs more than this many bytes do
_MOST_DELETED = 1000
_NO_ANSWER = "EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError", "ReadTimeoutError"
_CAUSES = {  # by S3 error code, or by the name of botocore's exception
    name: cause
    for names, cause in {
        "EndpointConnectionError ConnectTimeoutError": "the endpoint is unreachable",
        "ProxyConnectionError": "the proxy is unreachable",
        "ReadTimeoutError": "the endpoint is unreachable, since it did not answer in time",
        "ConnectionClosedError ResponseStreamingError IncompleteReadError": "the connection broke off",
        "SSLError": "TLS failed; if the endpoint has a private certificate authority, set AWS_CA_BUNDLE",
        "ResponseParserError": "the answer is not an S3 answer; check AWS_ENDPOINT_URL",
        "NoCredentialsError PartialCredentialsError": (
            "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the sidecar a role"
        ),
        "ProfileNotFound": "the profile that AWS_PROFILE names does not exist",
        "InvalidRegionError": "the region is not valid; check AWS_REGION or AWS_DEFAULT_REGION",
        "ValueError": "a setting is not valid; check AWS_ENDPOINT_URL and the other AWS_ variables",
        "AccessDenied 403": "access is denied",
        "InvalidAccessKeyId SignatureDoesNotMatch": "access is denied, since the access key or its secret is wrong",
        "ExpiredToken InvalidToken": "access is denied, since the session token is wrong or has expired",
        "RequestTimeTooSkewed": "access is denied, since this machine's clock is wrong",
        "NoSuchBucket": "there is no such bucket",
        "BadDigest": "the object was damaged on its way",
    }.items()
    for name in names.split()
}


class BucketError(SidecarError):
    """A call to the bucket failed. The message names the url and the cause, and never a secret."""


class Unreachable(BucketError):
    """The endpoint did not answer, so a call for another object would fail too."""


class StoredObject(NamedTuple):
    key: str  # relative to the url's prefix
    size: int
    modified_ns: int


class Bucket:
    def __init__(self, url: str) -> None:
        """`url` is `s3://bucket` or `s3://bucket/prefix`. Nothing is looked up or contacted before the first call."""
        if not (found := _URL.fullmatch(url)):  # The message leaves the url out, since it may hold a password.
            raise ConfigError("the url of a bucket must look like s3://bucket or s3://bucket/prefix")
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise ConfigError(f"{url} needs the s3 extra: pip install 'dedup-sidecar[s3]'") from None
        folder = (found[2] or "").strip("/")
        self.url, self._name, self._prefix = url, found[1], folder and f"{folder}/"
        self._connect: Callable[[], Any] = lambda: boto3.Session(
            region_name=os.environ.get("AWS_REGION") or None
        ).client("s3", config=Config(**_CLIENT_OPTIONS))
        self._client: Any = None
        self._deletes_in_bulk = True
        self._connecting = threading.Lock()

    def upload(self, path: Path, key: str) -> None:
        """Returns once the object is stored whole. A file that cannot be opened or read raises OSError."""
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).digest()
            file.seek(0)
            with self._calling("upload to") as client:
                checksum = base64.b64encode(digest).decode()
                client.put_object(Bucket=self._name, Key=self._prefix + key, Body=file, ContentMD5=checksum)

    def objects(self, prefix: str = "") -> Iterator[StoredObject]:
        """Lists the objects whose keys start with `prefix`, a page at a time."""
        for page in self._pages(prefix):
            for each in page.get("Contents", ()):
                if not each["Key"].endswith("/"):  # Consoles make such an object to show an empty folder.
                    modified_ns = round(each["LastModified"].timestamp() * 1000) * 10**6
                    yield StoredObject(each["Key"].removeprefix(self._prefix), each["Size"], modified_ns)

    def folders(self, prefix: str = "") -> list[str]:
        found = (
            each["Prefix"] for page in self._pages(prefix, Delimiter="/") for each in page.get("CommonPrefixes", ())
        )
        return sorted(each.removeprefix(self._prefix) for each in found)

    def files(self) -> list[StoredObject]:
        """Nothing of ours is at the top of a bucket."""
        return []

    def _pages(self, prefix: str, **options: str) -> Iterator[dict[str, Any]]:
        with self._calling("list") as client:
            paginator = client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._name, Prefix=self._prefix + prefix, **options):
                if "Name" not in page and "Contents" not in page:  # botocore reads a web page as an empty listing.
                    raise BucketError(f"cannot list {self.url}: {_CAUSES['ResponseParserError']}")
                yield page

    def read(self, key: str, span: range | None = None) -> bytes | None:
        """Returns None if there is no such object."""
        options = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        with self._calling("read from") as client:
            try:
                answer = client.get_object(Bucket=self._name, Key=self._prefix + key, **options)
            except client.exceptions.NoSuchKey:
                return None
            with closing(answer["Body"]) as body:
                return bytes(body.read())

    def open(self, key: str, size: int) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self, key, size), buffer_size=1)

    def delete(self, keys: Iterable[str]) -> None:
        """An object that is already gone is no error, although Google's store answers 404 for it."""
        left = iter(keys)
        while some := [self._prefix + key for key in itertools.islice(left, _MOST_DELETED)]:
            with self._calling("delete from") as client:
                for key in self._delete_in_bulk(client, some):
                    try:
                        client.delete_object(Bucket=self._name, Key=key)
                    except client.exceptions.ClientError as error:
                        if error.response["Error"].get("Code") not in ("NoSuchKey", "404"):
                            raise

    def _delete_in_bulk(self, client: Any, keys: list[str]) -> list[str]:
        """Returns the keys that are left. Not every store has this call, or takes the checksum that it needs."""
        from botocore.exceptions import ReadTimeoutError

        if len(keys) > 1 and self._deletes_in_bulk:
            try:
                objects = [{"Key": key} for key in keys]
                answer = client.delete_objects(Bucket=self._name, Delete={"Objects": objects, "Quiet": True})
                return [each["Key"] for each in answer.get("Errors", ())]
            except client.exceptions.ClientError as error:
                self._deletes_in_bulk = error.response["ResponseMetadata"]["HTTPStatusCode"] not in (400, 405, 501)
            except ReadTimeoutError:
                pass  # Some stores delete the objects one by one, and answer only after the last.
        return keys

    @contextmanager
    def _calling(self, action: str) -> Iterator[Any]:
        try:
            with self._connecting:
                client = self._client = self._client or self._connect()
            yield client
        except BucketError:
            raise
        except Exception as error:  # botocore also lets ValueError, OSError and urllib3's errors through.
            if type(error).__name__ == "NoCredentialsError":
                self._client = None  # A client looks for credentials only once, and they may appear later.
            kind = Unreachable if type(error).__name__ in _NO_ANSWER else BucketError
            raise kind(f"cannot {action} {self.url}: {_cause(error)}") from None


class _Ranges(io.RawIOBase):
    """An object as a file. It fetches the ranges that are read, and keeps the latest and the object's end."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key = bucket, key
        self._size, self._at = size, 0
        self._fetched: dict[bool, tuple[int, bytes]] = {}  # by whether it is the end, with where it starts

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, stop = self._at, min(self._at + len(buffer), self._size)
        if start >= stop:
            return 0
        held = (each for each in self._fetched.values() if each[0] <= start and stop <= each[0] + len(each[1]))
        first, data = next(held, None) or self._fetch(start, stop)
        part = memoryview(data)[start - first : stop - first]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        stop = min(max(stop, start + _LEAST_READ_BYTES), self._size)
        start = max(min(start, stop - _LEAST_READ_BYTES), 0)
        if (data := self._bucket.read(self._key, range(start, stop))) is None:
            raise FileNotFoundError(self._key)
        self._fetched[stop == self._size] = start, data
        return start, data


def _cause(error: Exception) -> str:
    """The error's own text is left out, because it can quote a key id, a signature or the endpoint's password."""
    answer = getattr(error, "response", None)
    if isinstance(answer, dict) and (code := answer.get("Error", {}).get("Code")):
        return _CAUSES.get(code) or f"the server answered {re.sub(r'[^A-Za-z0-9.]', '', code)[:64]}"
    return _CAUSES.get(type(error).__name__) or f"the S3 client failed with {type(error).__name__}"
