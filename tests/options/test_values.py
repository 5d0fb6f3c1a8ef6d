import pytest

from sidecar.options.paths import FieldPath
from sidecar.options.values import Address, Duration, Size


@pytest.mark.parametrize(
    ("spelling", "seconds"),
    [("500ms", 0.5), ("5s", 5), ("5 min", 300), ("1h30m", 5400), ("1h 30m", 5400), ("2.5S", 2.5), ("1 day", 86400),
     (90, 90), ("90", 90), (0.25, 0.25), (1e-6, 1e-6), (" 10 seconds ", 10)],
)  # fmt: skip
def test_durations(spelling, seconds):
    duration = Duration.parse(spelling)
    assert duration == round(seconds * 10**9)
    assert Duration.parse(str(duration)) == duration


@pytest.mark.parametrize("spelling", ["", "soon", "5 parsecs", "-5s", 0, "1:30", "1,5s", "1h30", True, None, "99999d"])
def test_what_is_no_duration(spelling):
    with pytest.raises(ValueError, match=r"duration|more than zero"):
        Duration.parse(spelling)


@pytest.mark.parametrize(
    ("spelling", "size"),
    [("10KB", 10_000), ("16MiB", 16 << 20), ("16Mi", 16 << 20), ("16M", 16_000_000), ("1.5 GiB", 3 << 29),
     ("16mib", 16 << 20), (4096, 4096), ("4096", 4096), ("12 bytes", 12), ("1_000", 1000)],
)  # fmt: skip
def test_sizes(spelling, size):
    assert Size.parse(spelling) == size
    assert Size.parse(str(Size(size))) == size


@pytest.mark.parametrize("spelling", ["", "big", "-1", "1,000", "5 iB", "1.5", True, "9999999999TB"])
def test_what_is_no_size(spelling):
    with pytest.raises(ValueError, match=r"size|too large"):
        Size.parse(spelling)


@pytest.mark.parametrize(
    ("spelling", "steps"),
    [
        ("a.b", (b"a", b"b")),
        ("a[0]", (b"a", 0)),
        ('a["x.y"]', (b"a", b"x.y")),
        ('["x.y"].z', (b"x.y", b"z")),
        ("$a['b'][1]['it''s']", (b"a", b"b", 1, b"it's")),
        ("$a-b", (b"a-b",)),
        ('.a."x.y"', (b"a", b"x.y")),
        ('."say \\"hi\\""', (b'say "hi"',)),
        ("@timestamp", (b"@timestamp",)),
        ("größe.user name", ("größe".encode(), b"user name")),
        ("$TAG", (None,)),
        ("$TAG[1]", (None, 1)),
        ("TAG", (b"TAG",)),
    ],
)
def test_paths(spelling, steps):
    path = FieldPath.parse(spelling)
    assert path.steps == steps
    assert FieldPath.parse(str(path)) == path


@pytest.mark.parametrize(
    "spelling", ["", ".", "a..b", "a.", "a[", "a[-1]", "[0]", "a[b]", 'a["x]', "$", "a." * 40 + "a"]
)
def test_what_is_no_path(spelling):
    with pytest.raises(ValueError, match="path"):
        FieldPath.parse(spelling)


@pytest.mark.parametrize(
    ("spelling", "normal", "is_local"),
    [
        ("127.0.0.1:1", "127.0.0.1:1", True),
        ("localhost:80", "localhost:80", True),
        ("[::1]:80", "[::1]:80", True),
        (":80", "0.0.0.0:80", False),
        ("logs.example:80", "logs.example:80", False),
        ("unix:///run/a.sock", "unix:/run/a.sock", True),
    ],
)
def test_addresses(spelling, normal, is_local):
    address = Address.parse(spelling)
    assert (str(address), address.is_local) == (normal, is_local)
