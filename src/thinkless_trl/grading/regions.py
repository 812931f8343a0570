"""Compare subsets of the real line, written as intervals, inequalities, points or any mixture of them."""

from dataclasses import dataclass
from itertools import combinations

from .arithmetic import Arithmetic
from .forms import Bracketed, Form, Listing, Named, Relation, Scalar, SetOperation
from .reading import is_name, read
from .spelling import squeeze

_LOWEST, _HIGHEST = r"-\infty", r"\infty"


@dataclass(frozen=True)
class _Span:
    low: str
    high: str
    brackets: str


@dataclass(frozen=True)
class _Joined:
    operator: str
    parts: tuple["_Span | _Joined", ...]


_Region = _Span | _Joined


class _NotARegion(Exception):
    pass


def same_region(answer: Form, gold: Form, arithmetic: Arithmetic) -> bool:
    answer_names: set[str] = set()
    gold_names: set[str] = set()
    try:
        left, right = _region(answer, answer_names), _region(gold, gold_names)
        if max(len(answer_names), len(gold_names)) > 1:
            return False
        is_builder = isinstance(answer, SetOperation) or isinstance(gold, SetOperation)
        if len(answer_names | gold_names) > 1 and not is_builder:
            return False
        ends = [_LOWEST, _HIGHEST, *_ends(left), *_ends(right)]
        if (ranks := arithmetic.ranks(ends)) is None:
            return _same_symbolic(left, right, arithmetic)
        places = dict(zip(ends, ranks, strict=True))
        return _cells(left, places) == _cells(right, places)
    except _NotARegion:
        return False


def unknown_side(relation: Relation) -> int | None:
    """Which side of a solved inequality is the unknown."""
    if not set(relation.signs) <= {"<", r"\le"} and relation.signs != (r"\ne",):
        return None
    named = [index for index, side in enumerate(relation.sides) if is_name(side)]
    if len(relation.sides) == 2:
        return min(named, key=lambda index: relation.sides[index] != "x", default=None)
    return 1 if len(relation.sides) == 3 and 1 in named else None


def _region(form: Form, names: set[str]) -> _Region:
    """Adds the unknowns that it meets to `names`."""
    match form:
        case Scalar(text):
            return _Span(text, text, "[]")
        case Bracketed(brackets, (Scalar(low), Scalar(high))):
            return _Span(low, high, brackets)
        case Named(name, value):
            names.add(name)
            return _region(value, names)
        case Listing(_, (Relation((_, _), ("\\ne",)) as first, *rest)) if all(isinstance(r, Scalar) for r in rest):
            # x ≠ 1, 2
            return _Joined(r"\setminus", tuple(_region(item, names) for item in (first, *rest)))
        case Listing(operator, items) | SetOperation(operator, items):
            return _Joined(operator, tuple(_region(item, names) for item in items))
        case Relation(sides, signs) if (unknown := unknown_side(form)) is not None:
            names.add(squeeze(sides[unknown]))
            if signs == (r"\ne",):
                points = read(sides[1 - unknown])
                return _Joined(r"\setminus", (_Span(_LOWEST, _HIGHEST, "()"), _region(points, names)))
            low, high = (_LOWEST, *sides, _HIGHEST)[unknown : unknown + 3 : 2]
            low_sign, high_sign = ("<", *signs, "<")[unknown : unknown + 2]
            bounds = Bracketed("[("[low_sign == "<"] + "])"[high_sign == "<"], (read(low), read(high)))
            return _region(bounds, names)
    raise _NotARegion


def _ends(region: _Region) -> list[str]:
    if isinstance(region, _Span):
        return [region.low, region.high]
    return [end for part in region.parts for end in _ends(part)]


def _cells(region: _Region, places: dict[str, int]) -> set[int]:
    """The ends cut the line into cells: cell 2k is the k-th end, and cell 2k + 1 the gap after it."""
    if isinstance(region, _Span):
        first = 2 * places[region.low] + (region.brackets[0] == "(")
        last = 2 * places[region.high] - (region.brackets[1] == ")")
        if cells := set(range(max(first, 1), min(last + 1, 2 * places[_HIGHEST]))):
            return cells
        raise _NotARegion
    parts = [_cells(part, places) for part in region.parts]
    if region.operator == r"\setminus":
        return parts[0].difference(*parts[1:])
    if region.operator == r"\cap":
        return set.intersection(*parts)
    if region.operator in (",", "and", "or"):
        if any(one <= other or other <= one for one, other in combinations(parts, 2)):
            raise _NotARegion  # `x > 2 or x ≥ 2` is two guesses
        if region.operator != "or" and (common := set.intersection(*parts)):
            return common
    return set().union(*parts)


def _same_symbolic(left: _Region, right: _Region, arithmetic: Arithmetic) -> bool:
    """Ends that hold a parameter have no order, so the two must be built alike."""
    if isinstance(left, _Joined) and len(left.parts) == 1:
        return _same_symbolic(left.parts[0], right, arithmetic)
    if isinstance(right, _Joined) and len(right.parts) == 1:
        return _same_symbolic(left, right.parts[0], arithmetic)
    if isinstance(left, _Span) and isinstance(right, _Span):
        return left.brackets == right.brackets and all(map(arithmetic.equal, _ends(left), _ends(right)))
    if isinstance(left, _Span) or isinstance(right, _Span) or len(left.parts) != len(right.parts):
        return False
    if {left.operator, right.operator} <= {r"\cup", "or", "set"}:
        found = [[_same_symbolic(one, other, arithmetic) for other in right.parts] for one in left.parts]
        return all(map(any, found)) and all(map(any, zip(*found, strict=True)))
    pairs = zip(left.parts, right.parts, strict=True)
    return left.operator == right.operator and all(_same_symbolic(one, other, arithmetic) for one, other in pairs)
