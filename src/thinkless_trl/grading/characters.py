"""Rewrite Unicode maths as LaTeX."""

import re
import unicodedata

_COMMANDS = {
    "×✕": "times", "·⋅∙•∗": "cdot", "÷": "div", "±": "pm", "∓": "mp", "√": "sqrt", "∞": "infty", "≈": "approx",
    "≤⩽≦": "le", "≥⩾≧": "ge", "≠": "ne", "∈": "in", "∉": "notin", "∪": "cup", "∩": "cap", "∖": "setminus",
    "∅": "emptyset", "⌊": "lfloor", "⌋": "rfloor", "⌈": "lceil", "⌉": "rceil", "⟨〈": "langle", "⟩〉": "rangle",
    "∠": "angle", "△": "triangle", "≡": "equiv",
}  # fmt: skip
_TEXTS = {
    "−–—‐‑‒": "-", "⁄∕": "/", "∶": ":", "∣": "|", "、": ",", "。": ".", "…": "...", "′’": "'", "\u200b\ufeff": "",
    "°º˚": r"^{\circ}", "℃": r"^{\circ}\text{C}", "℉": r"^{\circ}\text{F}", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]",
    "ℝ": r"\mathbb{R}", "ℤ": r"\mathbb{Z}", "ℕ": r"\mathbb{N}", "ℚ": r"\mathbb{Q}", "ℂ": r"\mathbb{C}",
    "或": " or ", "和且": " and ", "¢": " cents",
}  # fmt: skip
_TABLE = str.maketrans(
    {character: f"\\{name} " for characters, name in _COMMANDS.items() for character in characters}
    | {character: text for characters, text in _TEXTS.items() for character in characters}
)
# These go first: NFKC alone would turn 2³ into 23, and 1½ into 11/2.
_SCRIPTS = {"^": re.compile("[⁰¹²³⁴-⁹⁺⁻⁽⁾ⁿⁱˣᵏᵀ]+"), "_": re.compile("[₀-₉₊₋ₙₖᵢ]+")}
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_GREEK = re.compile("[Α-ΡΣ-Ωα-ρσ-ω]")


def to_latex(text: str) -> str:
    if text.isascii():
        return text
    for mark, script in _SCRIPTS.items():
        text = script.sub(mark + r"{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(_fraction, text).replace("^{°}", "°").replace("^°", "°")
    text = unicodedata.normalize("NFKC", text.translate(_TABLE)).translate(_TABLE)
    return _GREEK.sub(_greek_command, text)


def _fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("⁄")
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def _greek_command(match: re.Match[str]) -> str:
    name = unicodedata.name(match[0]).split()[-1].lower().replace("lamda", "lambda")
    return f"\\{name if match[0].islower() else name.title()} "
