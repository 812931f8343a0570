"""Take the unit off a value, and say whether two units can be the same."""

import re
from dataclasses import dataclass

from .words import DENOMINATORS, NUMBERS, SCALES, is_word

# Each unit's name, then its other spellings. Plurals in -s need no entry.
_SPELLINGS = """
    millimeter mm millimetre | centimeter cm centimetre | decimeter dm | meter metre 米 | kilometer km kilometre
    | inch inches in | foot feet ft | yard yd | mile mi | acre | hectare | unit
    | milligram mg | gram | kilogram kg kilo | ounce oz | pound lb £ | ton tonne
    | milliliter ml millilitre | liter litre | gallon gal | quart qt | pint | cup
    | millisecond ms | second sec | minute min | hour hr | day | week | month | year yr
    | dollar usd \\$ | cent | euro € | yuan yen ¥ 元 | rupee ₹ | percent % | degree deg ° 度 | radian rad
    | celsius | fahrenheit | kelvin | newton | joule | watt | volt | hertz hz | mole mol | calorie cal
    | north | south | east | west | left | right | up | down | clockwise | counterclockwise | bc | ad
    | increase profit gain | decrease loss
"""
_NAMES = {spelling: line.split()[0] for line in _SPELLINGS.split("|") for spelling in line.split()}
_COMPOUNDS = {"mph": "mile hour", "kph": "kilometer hour", "kmph": "kilometer hour", "cc": "cubic centimeter"}
_LETTERS = {
    "m": "meter", "g": "gram", "s": "second", "h": "hour", "l": "liter", "L": "liter", "N": "newton", "J": "joule",
    "W": "watt", "V": "volt", "K": "kelvin", "C": "celsius", "F": "fahrenheit",
}  # fmt: skip
_POWERS = {"square": 2, "sq": 2, "squared": 2, "^{2}": 2, "cubic": 3, "cu": 3, "cubed": 3, "^{3}": 3}
_AMOUNTS = {"dollar", "euro", "yuan", "rupee", "degree", "percent"}
# After a number these change it or hedge it, so they are never part of a unit.
_NOT_UNITS = {*NUMBERS, *SCALES, *DENOMINATORS, "halve", "hundredth", "thousandth"} - {"quarter"} | set(
    re.findall(
        r"\w+",
        """not no never nor or and but maybe perhaps possibly probably if unless except wrong incorrect false isn
        least most than over under above below greater plus minus negative factorial root power repeating recurring
        mod modulo base twice double doubled triple tripled halved divided multiplied choose otherwise""",
    )
)

_UPRIGHT_LETTER = re.compile(
    rf"((?:[\d}})]|\\pi|\\circ) *‹ *|‹[-\d.,/ ]*\d *)([{''.join(_LETTERS)}])(?![a-zA-Z]|›? *_)"
)
_CURRENCY = re.compile(r"([-+]?)(\\\$|[£€¥₹])(.+)")
_UNIT_PIECE = re.compile(r"\^\{-?[123]\}|\\\$|[%°£€¥₹]|\\cdot(?![a-z])|(?<![\\a-zA-Z])[^\W\d_]+|[ /.()'-]")


@dataclass(frozen=True)
class Unit:
    """The known units in a phrase, in order, and their power. A noun such as `students` leaves no trace."""

    names: tuple[str, ...] = ()
    power: int = 1

    def fits(self, other: "Unit") -> bool:
        if not self.names or not other.names:
            return True
        shorter, longer = sorted(([name for name in unit.names if name != "unit"] for unit in (self, other)), key=len)
        # $5 fits 5 dollars per hour, but 5 miles is not 5 miles per hour.
        shortened = set(shorter) <= _AMOUNTS and shorter == longer[: len(shorter)]
        return self.power == other.power and (shorter == longer or shortened)


def name_unit_letters(text: str) -> str:
    """Spell out a one-letter unit in upright text (between ‹ and ›), and drop those marks."""
    text = _UPRIGHT_LETTER.sub(lambda match: f"{match[1]} {_LETTERS[match[2]]}", text)
    return re.sub("[‹›]", " ", text)


def split_unit(text: str) -> tuple[str, Unit]:
    """The value and its unit. A word such as `million` moves into the value."""
    pieces = []
    if currency := _CURRENCY.fullmatch(text):
        text, pieces = currency[1] + currency[3], [currency[2]]
    if scale := re.search(rf"(?<=[\d}}]) ?({'|'.join(SCALES)})s?\b", text):
        text = f"({text[: scale.start()]})\\cdot {SCALES[scale[1]]}{text[scale.end() :]}"
    tail: list[re.Match[str]] = []
    for piece in reversed(list(_UNIT_PIECE.finditer(text))):
        if piece.end() != (tail[0].start() if tail else len(text)):
            break
        tail.insert(0, piece)
    for index, piece in enumerate(tail):
        value = text[: piece.start()].removesuffix("(").strip()
        if piece[0].lower().removesuffix("s") in _NOT_UNITS or not value:
            break
        if _opens_unit(piece) and re.search(r"[\d\\]|^[a-z]$", value):
            words = [piece[0] for piece in tail[index:]]
            if any({word.lower(), word.lower().removesuffix("s")} & _NOT_UNITS for word in words):
                break
            return value, _unit(pieces + words)
    return text, _unit(pieces)


def drop_unit_letter(text: str, unit: Unit) -> str:
    """The `m` of `5 m` is a variable, unless the other side is in meters."""
    letter = re.fullmatch(r"(.*[\d}]) ?([a-zA-Z])(?:\^\{([23])\})?", text)
    if letter and Unit((_LETTERS.get(letter[2], ""),), int(letter[3] or 1)) == unit:
        return letter[1]
    return text


def _name(word: str) -> str | None:
    return _NAMES.get(word.lower()) or (_NAMES.get(word.lower().removesuffix("s")) if len(word) > 2 else None)


def _opens_unit(piece: re.Match[str]) -> bool:
    word, before, after = piece[0], piece.string[: piece.start()], piece.string[piece.end() :]
    if not word.isalpha():  # The sign in `\sin 30°` belongs to the angle.
        return word in _NAMES and not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", before)
    if before.endswith(("-", "+", "/", "\\cdot ", "^")) or word.lower() in ("squared", "cubed"):
        return False
    if word.lower() in ("ad", "bc", "ms") and not (word.isupper() or before.endswith(" ")):
        return False
    is_known = _name(word) or word.lower() in _COMPOUNDS or word.lower() in _POWERS or (word, after[:2]) == ("m", "/s")
    return bool(is_known) or (is_word(word) and (before.endswith((" ", "(")) or not word.isascii()))


def _unit(words: list[str]) -> Unit:
    words = [part for word in words for part in _COMPOUNDS.get(word.lower(), word).split()]
    if "in" in words[1:-1]:  # "in total"
        words = [words[0], *(word for word in words[1:] if word != "in")]
    names = dict.fromkeys(name for word in words if (name := _LETTERS.get(word) or _name(word)))
    return Unit(tuple(names), max((_POWERS.get(word.lower(), 1) for word in words), default=1))
