import base64
import hashlib
import os
import random
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sidecar.errors import ConfigError
from sidecar.state.bucket import _CLIENT_OPTIONS, Bucket, BucketError
from tests.support.s3 import KEY_ID, SECRET, environment


@pytest.fixture
def segment(tmp_path):
    path = tmp_path / "segment"
    path.write_bytes(random.Random(1).randbytes(300_000))
    return path


@pytest.fixture(params=["upload", "objects", "read", "delete"])
def call(request, segment):
    return {
        "upload": lambda bucket: bucket.upload(segment, "a"),
        "objects": lambda bucket: list(bucket.objects()),
        "read": lambda bucket: bucket.read("a"),
        "delete": lambda bucket: bucket.delete(["a"]),
    }[request.param]


@pytest.fixture
def answering(monkeypatch):
    """Starts an endpoint that gives every request the same answer, and returns the headers that it receives."""
    servers, received = [], []

    def start(status, body=b"", length=None, answers_posts=True):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                received.append(self.headers)
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_response(status)
                self.send_header("Content-Length", str(length or len(body)))
                self.end_headers()
                self.wfile.write(body)

            def do_POST(self):
                if answers_posts:
                    self.do_GET()
                else:
                    self.rfile.read()  # until the client hangs up

            do_PUT = do_DELETE = do_GET

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        for name, value in environment(servers[-1].server_port).items():
            monkeypatch.setenv(name, value)
        return received

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def keys(bucket, prefix=""):
    return sorted(each.key for each in bucket.objects(prefix))


@pytest.mark.parametrize(("ending", "folder"), [("", ""), ("/", ""), ("/eu/1", "eu/1"), ("/eu/1/", "eu/1")])
def test_an_object_is_stored_listed_read_and_deleted(s3, segment, ending, folder):
    bucket, key, threads = Bucket(s3.url + ending), "shop %2F+é/1.seg", set(threading.enumerate())
    bucket.upload(segment, key)
    assert (s3.files / folder / key).read_bytes() == bucket.read(key) == segment.read_bytes()
    [stored] = bucket.objects()
    assert (stored.key, stored.size) == (key, 300_000)
    assert abs(stored.modified_ns - time.time_ns()) < 300 * 10**9
    bucket.delete([key])
    bucket.delete([key])
    assert bucket.read(key) is None and keys(bucket) == []
    assert set(threading.enumerate()) <= threads


def test_a_listing_keeps_to_its_prefix(s3, segment):
    for key in ("eu/shop/1", "eu/shop/2", "eu/shop2/1", "eu2/shop/1"):
        Bucket(s3.url).upload(segment, key)
    bucket = Bucket(s3.url + "/eu")
    assert keys(bucket) == keys(bucket, "sh") == ["shop/1", "shop/2", "shop2/1"]
    assert keys(bucket, "shop/") == ["shop/1", "shop/2"]
    assert keys(bucket, "bank/") == []


def test_a_listing_goes_past_the_first_page(s3):
    names = [f"{number:04}" for number in range(1100)]
    for name in names:
        (s3.files / name).touch()
    assert keys(Bucket(s3.url)) == names


def test_a_host_name_as_endpoint_gets_the_bucket_in_the_path(answering, monkeypatch):
    received = answering(200, b"data")
    endpoint = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("no_proxy", "localhost")
    assert Bucket("s3://logs").read("a") == b"data"
    assert received[0]["Host"] == endpoint.removeprefix("http://")


def test_an_outage_is_named_and_the_same_bucket_works_after_it(s3, segment):
    bucket = Bucket(s3.url)
    bucket.upload(segment, "a")
    s3.stop()
    with pytest.raises(BucketError, match="cannot read from s3://logs: the endpoint is unreachable"):
        bucket.read("a")
    s3.start()
    assert bucket.read("a") == segment.read_bytes()


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_named_but_not_shown(s3, call, monkeypatch, variable):
    monkeypatch.setenv(variable, "mistyped")
    with pytest.raises(BucketError, match="s3://logs: access is denied") as raised:
        call(Bucket(s3.url))
    assert not any(secret in str(raised.value) for secret in ("mistyped", KEY_ID, SECRET))


def test_a_missing_bucket_is_named(s3, call):
    with pytest.raises(BucketError, match="s3://absent/eu: there is no such bucket"):
        call(Bucket("s3://absent/eu"))


def test_credentials_that_appear_later_are_used(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    bucket = Bucket(s3.url)
    with pytest.raises(BucketError, match="there are no credentials"):
        keys(bucket)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    assert keys(bucket) == []


@pytest.mark.parametrize(("variable", "value"), [("AWS_PROFILE", "absent"), ("AWS_DEFAULT_REGION", "eu west")])
def test_a_bad_setting_fails_the_first_call_and_not_the_constructor(answering, monkeypatch, variable, value):
    answering(200)
    monkeypatch.setenv(variable, value)
    bucket = Bucket("s3://logs")
    with pytest.raises(BucketError, match=variable):
        bucket.read("a")


def test_an_upload_carries_the_checksum_that_every_server_knows(answering, segment):
    received = answering(400, b"<Error><Code>BadDigest</Code></Error>")
    with pytest.raises(BucketError, match="damaged on its way"):
        Bucket("s3://logs").upload(segment, "a")
    assert base64.b64decode(received[0]["Content-MD5"]) == hashlib.md5(segment.read_bytes()).digest()
    assert not [name for name in received[0] if "checksum" in name.lower() or "trailer" in name.lower()]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, b"half", 8), "the connection broke off"),
        ((404, b"no such page"), "the server answered 404"),
        ((400, b"<Error><Code>Odd\n</Code><Message>test-key-id</Message></Error>"), "the server answered Odd"),
    ],
)
def test_a_bad_answer_is_neither_data_nor_a_missing_object(answering, answer, cause):
    answering(*answer)
    with pytest.raises(BucketError) as raised:
        Bucket("s3://logs").read("a")
    assert str(raised.value) == f"cannot read from s3://logs: {cause}"


def test_a_web_page_is_not_an_empty_listing(answering):
    answering(200, b"<html><body>Sign in</body></html>")
    with pytest.raises(BucketError, match="not an S3 answer"):
        keys(Bucket("s3://logs"))


@pytest.mark.slow
@pytest.mark.timeout(45)  # With botocore's defaults, the call would take five minutes.
def test_a_silent_endpoint_is_given_up(monkeypatch, segment):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name, value in environment(silent.getsockname()[1]).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(BucketError, match="unreachable"):
            Bucket("s3://logs").upload(segment, "a")


@pytest.mark.parametrize("url", ["", "logs", "s3://", "s3:///eu", "gs://logs", "s3://id:hunter2@logs", "s3://logs/\n"])
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(ConfigError, match="s3://bucket/prefix") as raised:
        Bucket(url)
    assert "hunter2" not in str(raised.value)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ConfigError, match=r"dedup-sidecar\[s3\]"):
        Bucket("s3://logs")


@pytest.mark.parametrize("body", [b"", b"<Error><Code>NoSuchKey</Code></Error>"])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_a_404_for_a_deletion_is_no_failure(answering, body, names):
    received = answering(404, body)
    Bucket("s3://logs").delete(names)
    assert len(received) >= len(names)


def test_a_denied_deletion_stops_at_the_first_key(answering):
    received = answering(403, b"<Error><Code>AccessDenied</Code></Error>")
    with pytest.raises(BucketError, match="access is denied"):
        Bucket("s3://logs").delete(map(str, range(5000)))
    assert len(received) == 2  # for a thousand keys, and then for one


def test_a_store_that_is_slow_to_delete_in_bulk_is_asked_for_each_key(answering, monkeypatch):
    monkeypatch.setitem(_CLIENT_OPTIONS, "read_timeout", 0.5)
    received = answering(204, answers_posts=False)
    Bucket("s3://logs").delete(["a", "b", "c"])
    assert len(received) == 3


def test_aws_region_alone_names_the_region(answering, monkeypatch, segment):
    received = answering(200)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    Bucket("s3://logs").upload(segment, "a")
    assert "/eu-north-1/s3/" in received[0]["Authorization"]
