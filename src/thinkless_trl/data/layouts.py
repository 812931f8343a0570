"""Find the prompt, the gold and the written answers in a row of any known layout."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from ..errors import ThinklessError
from ..modes import END_THINK, SHORT, Mode
from .files import Row, column_key
from .markers import BEGIN_THOUGHT
from .sources import Source

Messages = list[dict[str, str]]

# Each in order of preference. A dot reaches into a nested column.
CHAT_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = ("prompt", "problem", "question", "instruction", *CHAT_COLUMNS)
GOLD_COLUMNS = ("final_answer", "answer", "reward_model.ground_truth", "ground_truth", "expected_answer", "gold")
SOLUTION_COLUMNS = ("solution", "ground_truth_solution")
RESPONSE_COLUMNS = ("generations", "deepseek_solution", "response", "output", "completion", *CHAT_COLUMNS)
REASONING_COLUMNS = ("deepseek_reasoning", "reasoning", "reasoning_content")

_ROLES = {"human": "user", "gpt": "assistant"}
_SENTENCE = re.compile(r"(?<![\\\w])[^\W\d_]{2,} [^\W\d_]{2,}|\n")
_key = lru_cache(maxsize=4096)(column_key)


@dataclass(frozen=True)
class Record:
    """One row, whose columns are looked up whatever their letter case."""

    place: str
    row: Row
    cells: Row

    def get(self, name: str) -> Any:
        key = _key(name)
        if key in self.cells or "." not in key:
            return self.row.get(name, self.cells.get(key))
        value: Any = self.cells
        for part in key.split("."):
            fields = _structured(value)
            value = {_key(k): v for k, v in fields.items()}.get(part) if isinstance(fields, dict) else None
        return value

    def find(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if _key(name) in self.cells or self.get(name) is not None), None)


class Table:
    """A source's records. Columns are chosen once, from the first, so that every row is read the same way."""

    def __init__(self, source: Source, problem_column: str | None = None, flag: str = "--problem_column") -> None:
        self.source = source
        self._hints = {_key(problem_column)} if problem_column else set(PROMPT_COLUMNS)
        first = next(iter(self), None)
        if first is None:
            raise ThinklessError(f"{source.name} holds no rows.")
        self.first = first
        self.prompt_column = self.require(problem_column, PROMPT_COLUMNS, "the problem", flag)

    def __iter__(self) -> Iterator[Record]:
        for place, row in self.source.rows(self._hints):
            if any(value not in (None, "") for value in row.values()):
                yield Record(place, row, {_key(name): value for name, value in row.items()})

    def require(self, named: str | None, usual: Sequence[str], holding: str, flag: str) -> str:
        if column := self.first.find([named] if named else usual):
            return column
        found = ", ".join(repr(name[:40]) for name in list(self.first.row)[:40])
        raise ThinklessError(
            f"{self.source.name} has no column {repr(named) if named else 'known to hold ' + holding}. Its columns "
            f"are {found}. Name the one with {holding} in {flag} (`{flag.removeprefix('--')}=` in Python)."
        )

    def prompt(self, record: Record) -> Messages | None:
        """The turns up to the last user turn. Plain text is one user message."""
        value = record.get(self.prompt_column)
        turns = _turns(value)
        if turns is None:
            extra = record.get("input") if self.prompt_column == "instruction" else None
            turns = [{"role": "user", "content": "\n\n".join(filter(None, map(as_text, (value, extra))))}]
        # OpenThoughts' system turn asks for markers that the stored answers no longer have.
        turns = [turn for turn in turns if not (turn["role"] == "system" and BEGIN_THOUGHT in turn["content"])]
        while turns and turns[-1]["role"] != "user":
            turns.pop()
        return turns if turns and turns[-1]["content"].strip() else None


def as_text(value: Any) -> str:
    """Empty for a missing value, and for a list or an object, which is no one text."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or isinstance(value, list | dict) or value != value:
        return ""
    # JSON can spell half of a surrogate pair, which no file or tokenizer takes.
    return str(value).encode(errors="replace").decode()


def _structured(value: Any) -> Any:
    """CSV files hold nested columns as JSON text."""
    if isinstance(value, str) and re.match(r'\s*(\[\s*)?\{\s*"', value):
        try:
            return json.loads(value, parse_float=str)
        except (ValueError, RecursionError):
            return value
    return value


def _turns(value: Any) -> Messages | None:
    value = _structured(value)
    if not (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        return None
    turns = []
    for turn in ({_key(name): field for name, field in turn.items()} for turn in value):
        role, content = _key(as_text(turn.get("role") or turn.get("from"))), turn.get("content") or turn.get("value")
        if isinstance(content, list):
            parts = [part.get("text") if isinstance(part, dict) else part for part in content]
            # Without its picture a problem cannot be solved.
            content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
        if reasoning := as_text(turn.get("reasoning_content") or turn.get("reasoning")):
            content = reasoning + END_THINK + as_text(content)
        turns.append({"role": _ROLES.get(role, role), "content": as_text(content)})
    return turns


def gold(record: Record, column: str) -> str:
    """The bare gold, or the empty text. Worked solutions end in a box or, as in GSM8K, in `#### gold`."""
    from ..grading import last_box

    text = as_text(record.get(column)).strip()
    _, hashes, tail = text.rpartition("####")
    if hashes and "\n" not in tail.strip() and "\\boxed" not in tail:
        return tail.strip()
    if "\\boxed" in text or "\\fbox" in text:
        return (last_box(text) or "").strip()
    return "" if _key(column) in SOLUTION_COLUMNS and _SENTENCE.search(text) else text


def responses(record: Record, column: str, mode: Mode) -> list[str]:
    """The row's written answers, best first, with their source's markers still in them."""
    value = record.get(column)
    if (turns := _turns(value)) is not None:
        return [turn["content"] for turn in turns[-1:] if turn["role"] == "assistant"]
    if isinstance(value, list):
        complete, right = (
            chain(record.get(name) or (), [True] * len(value))
            for name in ("is_reasoning_complete", "correctness_math_verify")
        )
        whole = [(as_text(text), ok) for text, done, ok in zip(value, complete, right, strict=False) if done]
        # OpenR1 puts in `messages` a trace that an LLM judge passed where math-verify passed none.
        judged = responses(record, "messages", mode) if column != "messages" else []
        return [text for text, ok in whole if ok] + judged + [text for text, ok in whole if not ok]
    text = as_text(value)
    reasoning = as_text(record.get(record.find(REASONING_COLUMNS) or "")) if mode == "think" else ""
    return [reasoning + END_THINK + text if reasoning and END_THINK not in text else text]


def is_marked_short(text: str) -> bool:
    return text.lstrip().startswith(SHORT)
