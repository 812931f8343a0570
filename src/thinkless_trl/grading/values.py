"""Compare single values: quantities, numerals in a base, clock times, ratios and words."""

import re
from math import gcd

from .arithmetic import Arithmetic
from .forms import Colons, Form, InBase, Scalar, Words
from .numerals import exact_value
from .spelling import squeeze
from .units import drop_unit_letter, standard_unit_names

_CLOCK = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?")


def same_value(left: Form, right: Form, arithmetic: Arithmetic) -> bool:
    """The order of the two does not matter."""
    match left, right:
        case Scalar() as one, Scalar() as other:
            return _same_quantity(one, other, arithmetic)
        case InBase(digits, base), InBase(other_digits, other_base):
            return base == other_base and _numeral(digits) == _numeral(other_digits)
        case (InBase(digits), Scalar(text) | Words(text)) | (Scalar(text) | Words(text), InBase(digits)):
            return _numeral(digits) == _numeral(text)
        case Colons() as one, Colons() as other:
            return _same_colons(one, other, arithmetic)
        case (Colons() as colons, Scalar() as scalar) | (Scalar() as scalar, Colons() as colons):
            return _is_worth(colons, scalar, arithmetic)
        case Words(text) | Scalar(text), Words(other_text) | Scalar(other_text):
            return _folded(text) == _folded(other_text)
    return False


def _same_quantity(left: Scalar, right: Scalar, arithmetic: Arithmetic) -> bool:
    if left.unit.fits(right.unit):
        texts = drop_unit_letter(left.text, right.unit), drop_unit_letter(right.text, left.unit)
        if arithmetic.equal(*texts):
            return True
    for marked, bare in ((left, right), (right, left)):
        if marked.unit.names[:1] == ("percent",) and not bare.unit.names:
            share, value = exact_value(marked.text), exact_value(bare.text)
            if share is not None and value is not None:
                return share == 100 * value
            return arithmetic.equal(f"({marked.text})/100", bare.text)
        if marked.unit.names == ("degree",) and bare.unit.names in ((), ("radian",)) and r"\pi" in bare.text:
            return arithmetic.equal(f"({marked.text})\\pi/180", bare.text)
    return False


def _same_colons(left: Colons, right: Colons, arithmetic: Arithmetic) -> bool:
    left_time, right_time = _time(left), _time(right)
    if left_time and right_time:
        # 4:30 is 4:30 p.m. with its unit dropped.
        as_written = not (left.half and right.half) and int(left.parts[0]) == int(right.parts[0])
        return left_time[1:] == right_time[1:] and (as_written or left_time[0] == right_time[0])
    if left.half or right.half or len(left.parts) != len(right.parts):
        return False
    if all(map(arithmetic.equal, left.parts, right.parts)):
        return True
    if left_time or right_time:
        return False
    return all(
        arithmetic.equal(f"({one})/({left.parts[0]})", f"({other})/({right.parts[0]})")
        for one, other in zip(left.parts[1:], right.parts[1:], strict=True)
    )


def _is_worth(colons: Colons, scalar: Scalar, arithmetic: Arithmetic) -> bool:
    if time := _time(colons):
        if time[1:] == (0, 0):
            return not scalar.unit.names and exact_value(scalar.text) == int(colons.parts[0])
        # Only a ratio in lowest terms, such as 9:16, may look like a time.
        if colons.parts[1].startswith("0") or gcd(*map(int, colons.parts)) != 1:
            return False
    if colons.half or len(colons.parts) != 2:
        return False
    return arithmetic.equal("({})/({})".format(*colons.parts), scalar.text)


def _time(colons: Colons) -> tuple[int, int, int] | None:
    if not (clock := _CLOCK.fullmatch(":".join(colons.parts))):
        return None
    hour, minute, second = (int(part or 0) for part in clock.groups())
    return hour % 12 + 12 * (colons.half == "p") if colons.half else hour % 24, minute, second


def _numeral(digits: str) -> str:
    return squeeze(digits).upper().lstrip("0")


def _folded(text: str) -> str:
    text = standard_unit_names(text)
    return squeeze(re.sub(r"(?<=[^\W\d])[-.'](?=[^\W\d]{2})|[\"]|(?<=[a-z]{2})!$", "", text)).casefold()
