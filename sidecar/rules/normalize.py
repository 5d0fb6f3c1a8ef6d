"""The `normalize` option, which masks parts of the strings in a key."""

import functools
import unicodedata
from typing import Annotated, Literal, get_args

from sidecar import kernel
from sidecar.kernel.types import MaskSpec
from sidecar.options.conditions import compile_pattern
from sidecar.options.values import Options, Text, doc
from sidecar.rules.tokens import ANSI, FIRST_TOKENS, SEVERITY_FIELDS, TOKENS

_FirstName = Literal["timestamps", "uuids", "ips", "hex", "numbers", "case", "whitespace", "punctuation", "articles"]
MaskName = Literal[_FirstName, "ansi", "ids", "durations", "sizes"]
_ARTICLES = ("a", "an", "the")


class OwnMask(Options, frozen=True, kw_only=True):
    """A custom mask takes exactly one of these three options."""

    words: Annotated[tuple[str, ...], doc("Words to leave out of the key, in upper or lower case.")] = ()
    pattern: Annotated[Text | None, doc("Text that matches this RE2 pattern is masked.")] = None
    keep: Annotated[Text | None, doc("Text that matches this RE2 pattern is never masked.")] = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.words, self.pattern, self.keep))) != 1:
            raise ValueError("give one of words, pattern and keep")
        if pattern := self.pattern or self.keep:
            compile_pattern(pattern)
        for word in self.words:
            if not word or any(unicodedata.category(char)[0] not in "LMN" and char != "_" for char in word):
                raise ValueError(f'"{word}" is not a single word; use a pattern for it')


Normalize = Annotated[
    tuple[MaskName | OwnMask, ...],
    doc("Parts of strings to ignore when making the key. Their order does not matter, and the record is not changed."),
]


def masks_for(normalize: tuple[MaskName | OwnMask, ...], for_fingerprint: bool = False) -> kernel.Masks | None:
    """Users store fingerprints, so for those, a list that the first release accepted masks as it did then."""
    if not normalize:
        return None
    own = [mask for mask in normalize if isinstance(mask, OwnMask)]
    words = [word.casefold() for mask in own for word in mask.words]
    is_first = for_fingerprint and {*normalize} <= {*own, *get_args(_FirstName)}
    spec = MaskSpec(
        remove=ANSI if "ansi" in normalize else None,
        keep="|".join(f"(?:{mask.keep})" for mask in own if mask.keep) or None,
        pattern="|".join(f"(?:{mask.pattern})" for mask in own if mask.pattern) or None,
        tokens=tuple(token for name, token in (FIRST_TOKENS if is_first else TOKENS) if name in normalize),
        numbers="numbers" in normalize,
        case="case" in normalize,
        words=(*words, *(_ARTICLES if "articles" in normalize else ())),
        punctuation="punctuation" in normalize,
        whitespace="whitespace" in normalize,
    )
    if spec.numbers and not is_first:
        spec = spec._replace(severity_fields=SEVERITY_FIELDS, signs=b"-+", separators=b".,")
    return _compiled(spec)


@functools.lru_cache(maxsize=256)
def _compiled(spec: MaskSpec) -> kernel.Masks:
    """The result is cached, because many tenants use the same masks and compiling them takes time and memory."""
    return kernel.Masks(spec)
