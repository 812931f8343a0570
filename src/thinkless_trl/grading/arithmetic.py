"""The questions about values that matching asks, answered exactly for plain numbers."""

from collections.abc import Sequence
from fractions import Fraction
from math import inf

from .numerals import exact_value
from .spelling import squeeze

_INFINITIES = {r"\infty": inf, r"+\infty": inf, r"-\infty": -inf}


class NeedsAlgebra(Exception):
    """The question is beyond plain numbers, so it must go to the worker."""


class Arithmetic:
    def equal(self, left: str, right: str) -> bool:
        if not left or not right:
            return False
        if squeeze(left) == squeeze(right):
            return True
        return self._plain(left) == self._plain(right)

    def ranks(self, texts: Sequence[str]) -> list[int] | None:
        """Each value's place among the distinct values. None unless all are real constants."""
        values = [self._plain(text) for text in texts]
        places = {value: place for place, value in enumerate(sorted(set(values)))}
        return [places[value] for value in values]

    def proportional(self, left: str, right: str, positively: bool) -> bool:
        """Whether one expression in variables is a constant multiple of the other."""
        raise NeedsAlgebra

    @staticmethod
    def _plain(text: str) -> Fraction | float:
        value = _INFINITIES.get(text, exact_value(text))
        if value is None:
            raise NeedsAlgebra
        return value
