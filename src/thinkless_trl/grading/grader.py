"""Grade responses against golds."""

from collections.abc import Iterable

from .boxes import final_answer


def grade(response: str, gold: str | float) -> bool:
    return grade_many([response], [gold])[0]


def grade_many(responses: Iterable[str], golds: Iterable[str | float]) -> list[bool]:
    pairs = [(final_answer(response), str(gold)) for response, gold in zip(responses, golds, strict=True)]
    verdicts = {pair: _is_right(*pair) for pair in set(pairs)}
    return [verdicts[pair] for pair in pairs]


def unreadable_golds(golds: Iterable[str | float | None]) -> dict[int, str]:
    return {row: "it is empty" for row, gold in enumerate(golds) if gold is None or not str(gold).strip()}


def timeout_count() -> int:
    return 0


def _is_right(answer: str | None, gold: str) -> bool:
    if answer is None:
        return False
    if answer.isdecimal() and gold.isdecimal():
        return answer.lstrip("0") == gold.lstrip("0")
    from math_verify import parse, verify

    left, right = (parse(f"${text.strip('$')}$", parsing_timeout=None) for text in (gold, answer))
    return answer == gold or verify(left, right, timeout_seconds=None)
