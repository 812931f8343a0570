"""Cut LaTeX at its top level. Any bracket closes any other, because intervals such as `[0, 1)` do."""

import re
from collections.abc import Iterator

_BRACKET = re.compile(
    r"(?P<open>\\begin\{\w+\}|\\[{]|\\l(?:angle|floor|ceil)|[(\[{])"
    r"|(?P<close>\\end\{\w+\}|\\[}]|\\r(?:angle|floor|ceil)|[)\]}])"
    r"|\\\\"
)


def _depths(text: str, start: int = 0) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket, and the depth after it."""
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        if bracket.lastgroup:
            depth += 1 if bracket.lastgroup == "open" else -1
            yield bracket, depth


def nesting(text: str) -> int:
    return max((depth for _, depth in _depths(text)), default=0)


def group_end(text: str, start: int) -> int | None:
    """The position just past the bracket that closes the one at `start`."""
    if not _BRACKET.match(text, start):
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
