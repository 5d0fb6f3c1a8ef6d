"""Arithmetic on 64-bit hashes."""

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio


def mix(value: int) -> int:
    value = value * GOLDEN & MASK
    return (value ^ value >> 32) * GOLDEN & MASK


def term(place: int, spelling: int) -> int:
    """A pattern's hash is the sum of its tokens' terms, so that one token can be swapped without hashing the rest."""
    return mix(spelling + place * GOLDEN)
