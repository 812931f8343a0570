"""Cut LaTeX at its top level. Any bracket closes any other, because intervals such as `[0, 1)` do."""

import re
from collections.abc import Iterator

_BRACKET = re.compile(
    r"(?P<open>\\begin\{\w+\}|\\[{]|\\l(?:angle|floor|ceil)|[(\[{])"
    r"|(?P<close>\\end\{\w+\}|\\[}]|\\r(?:angle|floor|ceil)|[)\]}])"
    r"|\\\\"
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def _depths(text: str, start: int = 0) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket, and the depth after it."""
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        if bracket.lastgroup:
            depth = max(depth + (1 if bracket.lastgroup == "open" else -1), 0)
            yield bracket, depth


def nesting(text: str) -> int:
    return max((depth for _, depth in _depths(text)), default=0)


def brace_end(text: str, start: int) -> int | None:
    """The position just past the brace that closes the one at `start`. As in TeX, no other bracket counts."""
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.end()
    return None


def group_end(text: str, start: int) -> int | None:
    """The position just past the bracket that closes the one at `start`."""
    if not (opening := _BRACKET.match(text, start)) or opening.lastgroup != "open":
        return None
    return next((bracket.end() for bracket, depth in _depths(text, start) if depth == 0), None)


def enclosed(text: str) -> tuple[str, str, str] | None:
    """Opening, content and closing, if one pair of brackets holds the whole text."""
    if group_end(text, 0) != len(text):
        return None
    (opening, _), *_, (closing, _) = _depths(text)
    return opening[0], text[opening.end() : closing.start()].strip(), closing[0]


def split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """The pieces between top-level matches of the pattern `separator`, and those matches."""
    pieces, separators, depth, start = [], [], 0, 0
    for match in re.finditer(f"(?P<separator>{separator})|{_BRACKET.pattern}", text):
        if match.lastgroup == "separator" and depth <= 0:
            pieces.append(text[start : match.start()].strip())
            separators.append(match[0].strip())
            start = match.end()
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
    return [*pieces, text[start:].strip()], separators
