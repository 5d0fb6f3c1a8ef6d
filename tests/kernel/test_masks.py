# ruff: noqa: SIM905

import re
import unicodedata

import pytest

from sidecar.kernel import python
from sidecar.kernel.types import MAX_MATCHES, KeySpec, MaskSpec
from sidecar.rules.tokens import ANSI, SEVERITY_FIELDS, TOKENS
from tests.kernel.generate import chunk_of, randomly

ALL = MaskSpec(SEVERITY_FIELDS, ANSI, tokens=tuple(token for _, token in TOKENS), numbers=True)
PROSE = MaskSpec(case=True, punctuation=True, whitespace=True)
MARKS = {b"\xf8": b"<n>", b"\xf9": b"<p>", b"\xfa": b"<uuid>", b"\xfb": b"<ip>", b"\xfc": b"<time>"}
MARKS |= {b"\xfd": b"<duration>", b"\xfe": b"<size>"}


@pytest.mark.parametrize(
    ("spec", "text", "masked"),
    [
        (MaskSpec(words=("the",)), "The /purchase endpoint is down", "/purchase endpoint is down"),
        (MaskSpec(words=("the",)), "/purchase endpoint is down", "/purchase endpoint is down"),
        (MaskSpec(words=("the",)), "then bathe the_end", "then bathe the_end"),
        (ALL._replace(keep=r"status=\d+"), "took 12ms status=200", "took <duration> status=200"),
        (ALL._replace(keep=r"status=\d+"), "took 97ms status=404", "took <duration> status=404"),
        (ALL, "2024-03-10T10:11:12.123Z from 10.0.0.1:8080", "<time> from <ip>:<n>"),
        (ALL, "[Sun Dec 04 04:47:44 2005] fe80::1 00:1a:2b:3c:4d:5e", "[<time>] <ip> <n>"),
        (ALL, "id=123e4567-e89b-12d3-a456-426614174000.", "id=<uuid>."),
        (ALL, "0xFF deadbeef01 faced a1b2", "<n> <n> faced <n>"),
        (ALL, "v1.2.3 at -5.5, x-1 and worker7", "v<n> at <n>, x-<n> and worker<n>"),
        (ALL, "E0302 09:00:01.000001 7 \x1b[1m[::1]:80 1,024 KB", "E<time> <n> <ip>:<n> <size>"),
        (
            ALL,
            "<11>cart-7d9f8c6b5-xk2lp veth9f3a1c0 Http2ConnectionError",
            "<11>cart-<n> veth<n> Http<n>ConnectionError",
        ),
        (ALL, "ошибка 5 错误 ٣", "ошибка <n> 错误 ٣"),
        (PROSE, "  Größe,İ:  ΟΔΟΣ!", "grösse i̇ οδοσ"),
        (PROSE, "हिन्दी में त्रुटि। 数据库。连接", "हिन्दी में त्रुटि 数据库 连接"),
        (MaskSpec(pattern=r"user \w+"), "user bob, user élan", "<p>, user élan"),
        (MaskSpec(pattern="x*"), "axxb", "a<p>b"),
        (MaskSpec(pattern="x"), "x" * (MAX_MATCHES + 2), "<p>" * MAX_MATCHES + "xx"),
    ],
    ids=lambda argument: argument[:20] if isinstance(argument, str) else "",
)
def test_what_masks_leave(kernel, spec, text, masked):
    left = kernel.Masks(spec).apply(text.encode())
    assert re.sub(b"[\xf8-\xfe]", lambda mark: MARKS[mark[0]], left).decode() == masked


def test_stray_bytes_survive(kernel):
    assert kernel.Masks(PROSE).apply(b"A\xff\xe2\x82,  B") == b"a\xff\xe2\x82 b"


FRAGMENTS = [
    *"- - . . : :: , / _ T Z + 0 7 12 255 2024 0x a F ab1 dead beef1234 x".split(),
    *"the The ß SS İ é 日 。 ́ $ Mon Mar May UTC".split(),
    *"2024-03-10 10:11:12 10.0.0.1 fe80::1 00:1a:2b:3c:4d:5e 123e4567-e89b-12d3-a456-426614174000 10/Oct/2000".split(),
    *'< > [ ] % | ; " = e- ms s h d KB µs \x1b[ m level <11> E0302 ::1 ffff: fe80:: pod -xk2lp -7d9f8c6b5'.split(),
    *"https 3,1,2,-; 01HQ3K5Z8XJ7M2N4P6R8T0V1WY a1b2c3x 1,024 LINK-3- \\u001b[0m PT1M 00-1a-2b-3c-4d-5e".split(),
    *"    \t\n\xa0\x85\x1c\udcff\udcf8\udce2",
]


def some_text(random, fragments, most):
    return "".join(random.choices(fragments, k=random.randint(0, most))).encode(errors="surrogateescape")


@randomly(200)
def test_kernels_mask_alike(native, random):
    def maybe(value, otherwise=None):
        return value if random.random() < 0.4 else otherwise

    tokens = random.choice([(), ALL.tokens, ALL.tokens, ALL.tokens[:16], ALL.tokens[21:]])
    spec = ALL._replace(
        remove=maybe(ANSI),
        keep=maybe(random.choice([r"\b2\d\d\b", "^", "e*"])),
        pattern=maybe(random.choice([r"[a-f]\d", r"\s*", "^.", "é|$"])),
        tokens=tokens,
        words=maybe(("the", "ss", "é"), ()),
        **{name: maybe(True, False) for name in ("numbers", "case", "punctuation", "whitespace")},
    )
    ours, theirs = native.Masks(spec), python.Masks(spec)
    for text in (some_text(random, FRAGMENTS, 25) for _ in range(20)):
        assert ours.apply(text) == theirs.apply(text), (spec, text)


@pytest.mark.slow
def test_masking_a_long_string_of_near_misses_ends(kernel):
    """If the time were quadratic, any one of these would take many minutes."""
    masks = kernel.Masks(ALL)
    for unit in ("a", "1", "a1", "g1", "1s", "1.1s", "1,", "1:", "-b", "%A-", "A_", "\x1b]", "#033[1", "1s 1"):
        assert masks.apply(unit.encode() * 60_000 + b"x").endswith((b"x", b"\xf8"))


@randomly(30)
def test_kernels_leave_the_same_fields_unmasked(native, random):
    names, values = ["level", "LOG.Level", "a", "level.a", b"level"], ["3", "4", "123456", "", "a1", ["3"], "٣"]
    bodies = [{random.choice(names): random.choice(values), "level": random.choice(values)} for _ in range(20)]
    for spec in (KeySpec(), KeySpec(((b"level",), (b"LOG", b"Level")), missing="null")):
        ours, theirs = (k.Keyer(spec, k.Masks(ALL)).digest(chunk_of(k, *bodies), 0) for k in (native, python))
        assert ours == theirs


def test_kernels_class_and_fold_long_established_characters_alike(native):
    """Python's Unicode tables are as old as Python is, so only what they already assign can be compared."""
    known = (chr(code) for code in range(0x11000) if unicodedata.category(chr(code)) not in ("Cn", "Cs", "Co"))
    text = "".join(f"{character}.x" for character in known).encode()
    assert native.Masks(PROSE).apply(text) == python.Masks(PROSE).apply(text)


@pytest.mark.parametrize(
    ("pattern", "found", "missed"),
    [
        (r"^\d$", "3", "٣"),
        (r"^\w$", "_", "é"),
        (r"\s", "\f", "\v\xa0"),
        (r"[^\W\d]", "a", "é1"),
        (r"\bx", "éx", "ax"),
        (r"\Q(a.\E+", "(a..", "(ab"),
        (r"a{,2}{x}", "a{,2}{x}", "aa"),
        (r"^[a[b]$", "[", "c"),
        (r"^[a&&b~~]$", "&", "c"),
        (r"^[]a-]$", "]", "b"),
        (r"\<a\>", "<a>", " a "),
        (r"\101\x42\x{43}", "ABC", "abc"),
        (r"(?i)größe", "GRÖẞE", "grosse"),
        (r"(?P<n>\p{^Greek})\pL", "aλ", "λλ"),
        (r"a$", "a", "a\n"),
        (r"# a", "# a", "#a"),
    ],
)
def test_patterns_mean_what_they_mean_in_re2(kernel, pattern, found, missed):
    compiled = kernel.Pattern(pattern)
    assert (compiled.found_in(found.encode()), compiled.found_in(missed.encode())) == (True, False)


@pytest.mark.parametrize(
    ("pattern", "cause"), [("(a", "missing \\)"), (r"(a)\1", "invalid escape"), ("(?=a)", "invalid perl operator")]
)
def test_a_bad_pattern_is_refused_with_its_cause(kernel, pattern, cause):
    for build in (kernel.Pattern, lambda pattern: kernel.Masks(MaskSpec(keep=pattern))):
        with pytest.raises(ValueError, match=cause):
            build(pattern)


SYNTAX = [
    *r"a a b k é 1 . . ^ $ | | * + ? *? +? ( ( ) ) (?: (?i) (?s) (?m) (?U) (?-i:".split(),
    *r"[ [^ ] ] - && { } , {2} {1,} {0,2} {01}".split(),
    *r"\d \D \w \W \s \S \b \B \A \z \C \Q \E \. \- \] \n \x41 \012".split(),
    *r"\pL \PL \p{Lu} \p{^Latin} [:alpha:] [:^digit:]".split(),
    *r"[a-k] [^a] [\d-] [^\W] (a|b) (a*) (|a) (a|) (a?b?)".split(),
]
SUBJECTS = [*"aaabbkAK1é É\n.-]{},&\v\u212aλ\udcff\udcc3", "\udced\udca0\udc80", "\udce0\udc80\udc80"]


@randomly(200)
def test_kernels_match_patterns_alike(native, random):
    texts = [some_text(random, SUBJECTS, 8) for _ in range(12)]

    def results(kernel, pattern):
        try:
            masks, compiled = kernel.Masks(MaskSpec(pattern=pattern)), kernel.Pattern(pattern)
        except ValueError as error:
            return str(error)
        return [(text, compiled.found_in(text), masks.apply(text)) for text in texts]

    for pattern in (some_text(random, SYNTAX, 6).decode() for _ in range(4)):
        if not re.search(r"\(\?[imsU]\)[*+?{]", pattern):  # the native kernel refuses to repeat a change of flags
            assert results(native, pattern) == results(python, pattern), pattern
