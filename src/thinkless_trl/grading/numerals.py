"""Read plain numbers exactly, without SymPy."""

import re
from fractions import Fraction

_MAX_POWER_BITS = 100_000

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_SIGNED = rf"[-+]?{_DECIMAL}"
_QUOTIENT = re.compile(rf"\\frac\{{({_SIGNED})\}}\{{({_SIGNED})\}}|({_DECIMAL})/({_SIGNED})")
_POWER = re.compile(rf"(?:({_DECIMAL})\\cdot ?)?(\d+)\^\{{([-+]?\d+)\}}")
_MIXED = re.compile(r"(?<![\d.])(\d+)(?:\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+)(?![\d.]))(?![_^])")
_REPEATING = re.compile(
    r"(?<!\d)(\d*)\.(\d*)(?:\\overline\{(\d+)\}|\((\d+)\)$|(\\dot\{\d\}(?:\d*\\dot\{\d\})?))"
    r"|(?<!\d)(\d*)\.(\d{0,20}?)(?:(\d)\8{2,}+|(\d{2,20}?)\9++)\.\.\."
)
_GROUPED = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})++(?!,?\d)")
_E_NOTATION = re.compile(rf"(?<![\w.])({_DECIMAL})[eE]([-+]?\d+)(?![\w.^])")


def exact_value(text: str) -> Fraction | None:
    """None for anything but a signed decimal, fraction or modest power."""
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text.removeprefix("+"))
    try:
        if re.fullmatch(_DECIMAL, text):
            return sign * Fraction(text)
        if quotient := _QUOTIENT.fullmatch(text):
            return sign * Fraction(quotient[1] or quotient[3]) / Fraction(quotient[2] or quotient[4])
        if (power := _POWER.fullmatch(text)) and abs(int(power[3])) * int(power[2]).bit_length() <= _MAX_POWER_BITS:
            return sign * Fraction(power[1] or 1) * Fraction(power[2]) ** int(power[3])
    except ZeroDivisionError:
        pass
    return None


def with_plain_fractions(text: str) -> str:
    """Mixed numbers and repeating decimals become plain fractions."""
    return _REPEATING.sub(_repeating, _MIXED.sub(_mixed, text))


def number_readings(text: str) -> list[str]:
    """One text, or both where notation is ambiguous: `2,100` is a number or a list, `2e-1` is 0.2 or 2e − 1."""
    reading = _E_NOTATION.sub(r"\1\\cdot 10^{\2}", text)
    may_hold_e = reading != text and re.search(r"(?<![\d.])[2-9]\d*e[-+][1-9]", text)
    # In `(1,100)` the comma separates, but no entry is written `000`.
    must_group = re.search(r",0\d\d|\\\$", text)
    may_group = must_group or ", " in text or not re.search(r"[(\[]|\\\{|\\langle", text)
    grouped = _GROUPED.sub(lambda number: number[0].replace(",", ""), reading) if may_group else reading
    return [grouped, text] if may_hold_e or (grouped != reading and not must_group) else [grouped]


def _latex(value: Fraction) -> str:
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _mixed(match: re.Match[str]) -> str:
    whole, numerator, denominator = (int(digits) for digits in match.groups() if digits)
    return _latex(whole + Fraction(numerator, denominator)) if numerator < denominator else match[0]


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, block = (re.sub(r"\D", "", group) for group in match.groups() if group is not None)
    return _latex(Fraction(f"0{whole}.{fixed}0") + Fraction(int(block), (10 ** len(block) - 1) * 10 ** len(fixed)))
