"""The `normalize` option, which masks parts of the strings in a key."""

import unicodedata
from typing import Annotated, Literal

from sidecar import kernel
from sidecar.kernel.syntax import pattern_size
from sidecar.kernel.types import MaskSpec
from sidecar.options.patterns import compile_once, compile_pattern, reserve
from sidecar.options.values import Options, Text, doc
from sidecar.rules.tokens import ANSI, SEVERITY_FIELDS, TOKENS

MaskName = Literal[
    "timestamps",
    "uuids",
    "ips",
    "hex",
    "numbers",
    "case",
    "whitespace",
    "punctuation",
    "articles",
    "ansi",
    "ids",
    "durations",
    "sizes",
]
_MASK_BYTES = 512 << 10  # about what each mask with tokens adds to the native kernel's automaton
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


def masks_for(normalize: tuple[MaskName | OwnMask, ...]) -> kernel.Masks | None:
    if not normalize:
        return None
    own = [mask for mask in normalize if isinstance(mask, OwnMask)]
    words = [word.casefold() for mask in own for word in mask.words]
    spec = MaskSpec(
        severity_fields=SEVERITY_FIELDS if "numbers" in normalize else (),
        remove=ANSI if "ansi" in normalize else None,
        keep="|".join(f"(?:{mask.keep})" for mask in own if mask.keep) or None,
        pattern="|".join(f"(?:{mask.pattern})" for mask in own if mask.pattern) or None,
        tokens=tuple(token for name, token in TOKENS if name in normalize),
        numbers="numbers" in normalize,
        case="case" in normalize,
        words=(*words, *(_ARTICLES if "articles" in normalize else ())),
        punctuation="punctuation" in normalize,
        whitespace="whitespace" in normalize,
    )
    # Masks with the same tokens share one automaton, so it counts once.
    names = {name for name, _ in TOKENS if name in normalize}
    reserve(spec.tokens, len(names) * _MASK_BYTES)
    return compile_once(spec, sum(pattern_size(each) for each in (spec.keep, spec.pattern) if each), kernel.Masks)
