"""The kinds of answer. Their leaves hold normalised LaTeX."""

from __future__ import annotations

from dataclasses import dataclass

from .units import Unit


@dataclass(frozen=True)
class Scalar:
    """A number or an expression."""

    text: str
    unit: Unit


@dataclass(frozen=True)
class Words:
    """Compared by spelling, in any letter case."""

    text: str


@dataclass(frozen=True)
class Choice:
    """`(C) 12`."""

    letter: str
    value: Form


@dataclass(frozen=True)
class InBase:
    digits: str
    base: int


@dataclass(frozen=True)
class Colons:
    """A ratio or a clock time: `9:16` can be either. `half` is "a" or "p" after a.m. or p.m."""

    parts: tuple[str, ...]
    half: str | None = None


@dataclass(frozen=True)
class Bracketed:
    """A tuple or an interval: `(1, 2)` can be either."""

    brackets: str
    items: tuple[Form, ...]


@dataclass(frozen=True)
class Listing:
    """A bare list, joined by ",", "and" or "or", or a set in braces, with the joiner "set"."""

    joiner: str
    items: tuple[Form, ...]


@dataclass(frozen=True)
class Matrix:
    rows: tuple[tuple[Form, ...], ...]


@dataclass(frozen=True)
class Named:
    """`x = 5`, `f(n) = 2n`, `x \\in [0, 1]` or `(x, y) = (1, 2)`."""

    name: str
    value: Form


@dataclass(frozen=True)
class Relation:
    """Any other equation, or an inequality that is turned to ascend. One sign stands between each two sides."""

    sides: tuple[str, ...]
    signs: tuple[str, ...]


@dataclass(frozen=True)
class SetOperation:
    """`\\cup`, `\\cap` or `\\setminus`. A set-builder is a union of one item."""

    operator: str
    items: tuple[Form, ...]


Form = Scalar | Words | Choice | InBase | Colons | Bracketed | Listing | Matrix | Named | Relation | SetOperation
