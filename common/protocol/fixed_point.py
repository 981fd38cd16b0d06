"""A reply as 64-bit integers, which add up exactly, in any order and under masks."""

import math
from collections.abc import Mapping

import numpy as np

from fewfed.common.protocol.message import Layout, Reply
from fewfed.common.protocol.payload import Arrays

CHUNK_WORDS = 1 << 16  # worked on at once, which bounds memory
_CHECK_WORDS = 2
_MOST, _MOST_SUMMANDS = 2**53, 1024  # so many integers below this cannot overflow
# A small array may hold raw prices or their squares, so each of its numbers takes three words.
_SMALL, _WIDE_BITS = 1024, (-40, 8, 56)


class FixedPoint:
    """Two check words end a vector: a zero, and one that makes all its words add up to zero.

    Both survive a sum. So they show masks that have not cancelled, and a word that was spoilt on its way.
    """

    def __init__(self, kind: type[Reply], layout: Layout, summands: int) -> None:
        self._layout, self._most = layout, _MOST / max(1, summands / _MOST_SUMMANDS)
        self._places: dict[str, dict[int, int]] = {}  # by an array's fractional bits, where those words start
        self.words = 0
        for name, shape in layout.items():
            size = math.prod(shape)
            limbs = _WIDE_BITS if size <= _SMALL else (kind.declared()[name].bits,)
            self._places[name] = {bits: self.words + at * size for at, bits in enumerate(limbs)}
            self.words += len(limbs) * size
        self.words += _CHECK_WORDS

    def fits(self, arrays: Mapping[str, np.ndarray]) -> bool:
        limits = {name: math.ldexp(self._most, -min(places)) for name, places in self._places.items()}
        return all(
            -limits[name] < float(each.min(initial=0)) and float(each.max(initial=0)) < limits[name]
            for name, each in arrays.items()
        )

    def encoded(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """An absent array is zeros. Nothing is ever clipped."""
        if not self.fits(arrays):
            raise ValueError("a number is out of the fixed point's range")
        words = np.zeros(self.words, np.int64)
        for name, array in arrays.items():
            for start in range(0, array.size, CHUNK_WORDS):
                rest = array.reshape(-1)[start : start + CHUNK_WORDS].astype(float)
                for bits, place in self._places[name].items():
                    whole = np.rint(rest * 2.0**bits)
                    words[place + start :][: len(whole)] = whole
                    rest -= whole * 2.0**-bits
        words[-1:] -= words.sum(keepdims=True)
        return words.view(np.uint64)

    def decoded(self, words: np.ndarray) -> Arrays:
        arrays, signed = {}, words.view(np.int64)
        for name, shape in self._layout.items():
            places = self._places[name].items()
            limbs = [signed[place:][: math.prod(shape)] * 2.0**-bits for bits, place in places]
            arrays[name] = sum(limbs[1:], limbs[0]).reshape(shape)
        return arrays


def intact(words: np.ndarray) -> bool:
    return not (words[-_CHECK_WORDS] or words.sum())
