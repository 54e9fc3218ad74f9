"""SplitMix64 as a function of a counter, for any int64 type whose arithmetic wraps: vectors, or tensors."""

from typing import Any

BITS = 53
SMALLEST = 2.0 ** -(BITS + 1)  # stands in for a draw of 0, where its log is taken
_STEP, _ROUNDS = 0x9E3779B97F4A7C15 - 2**64, ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def _shifted(words: Any, shift: int) -> Any:
    return words >> shift & (1 << 64 - shift) - 1


def _scrambled(words: Any) -> Any:
    for shift, factor in _ROUNDS:
        words = (words ^ _shifted(words, shift)) * factor
    return words ^ _shifted(words, 31)


def bits(key: Any, places: Any) -> Any:
    """BITS random bits for each place, given a key of as many."""
    return _shifted(_scrambled(_scrambled(key) + places * _STEP), 64 - BITS)


def below(count: int, random_bits: Any) -> Any:
    """floor(count * random_bits / 2**BITS) for a count under 2**31, in two halves that do not overflow."""
    return (random_bits >> 22) * count + ((random_bits & (1 << 22) - 1) * count >> 22) >> BITS - 22


def uniforms(seed: Any, places: Any, int64: Any, float64: Any) -> Any:
    """A float64 from 0 up to 1 for each place, given a seed in that range."""
    return bits((seed * 2.0**BITS).to(int64), places).to(float64) * 2.0**-BITS
