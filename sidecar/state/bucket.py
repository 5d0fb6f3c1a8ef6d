"""Stores, lists, reads and deletes objects in an S3-compatible bucket. Every call blocks.

The endpoint, the region and the credentials come from the usual AWS_ variables and files.
"""

import base64
import hashlib
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sidecar.errors import ConfigError, SidecarError

_URL = re.compile(r"s3://([\w.-]{1,255})(?:/([^\0-\x1f]*))?", re.ASCII | re.IGNORECASE)
_CLIENT_OPTIONS = {
    # With these three, a call to a dead or silent endpoint fails within 15 seconds.
    "connect_timeout": 5,
    "read_timeout": 5,
    "retries": {"mode": "standard", "total_max_attempts": 2},
    # Many S3-compatible servers refuse botocore's default checksum trailer. Uploads carry Content-MD5 instead.
    "request_checksum_calculation": "when_required",
}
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
        "InvalidRegionError": "the region is not valid; check AWS_DEFAULT_REGION",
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
        self._connect: Callable[[], Any] = lambda: boto3.Session().client("s3", config=Config(**_CLIENT_OPTIONS))
        self._client: Any = None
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
        with self._calling("list") as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=self._prefix + prefix)
            for page in pages:
                if "Name" not in page and "Contents" not in page:  # botocore reads a web page as an empty listing.
                    raise BucketError(f"cannot list {self.url}: {_CAUSES['ResponseParserError']}")
                for each in page.get("Contents", ()):
                    if not each["Key"].endswith("/"):  # Consoles make such an object to show an empty folder.
                        modified_ns = round(each["LastModified"].timestamp() * 1000) * 10**6
                        yield StoredObject(each["Key"].removeprefix(self._prefix), each["Size"], modified_ns)

    def read(self, key: str) -> bytes | None:
        """Returns None if there is no such object."""
        with self._calling("read from") as client:
            try:
                answer = client.get_object(Bucket=self._name, Key=self._prefix + key)
            except client.exceptions.NoSuchKey:
                return None
            with closing(answer["Body"]) as body:
                return bytes(body.read())

    def delete(self, key: str) -> None:
        """An object that is already gone is no error."""
        with self._calling("delete from") as client:
            client.delete_object(Bucket=self._name, Key=self._prefix + key)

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


def _cause(error: Exception) -> str:
    """The error's own text is left out, because it can quote a key id, a signature or the endpoint's password."""
    answer = getattr(error, "response", None)
    if isinstance(answer, dict) and (code := answer.get("Error", {}).get("Code")):
        return _CAUSES.get(code) or f"the server answered {re.sub(r'[^A-Za-z0-9.]', '', code)[:64]}"
    return _CAUSES.get(type(error).__name__) or f"the S3 client failed with {type(error).__name__}"
