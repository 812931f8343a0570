"""Grade responses against golds. Plain numbers are settled here, and the rest in the worker."""

import atexit
import logging
import os
from collections.abc import Iterable
from functools import lru_cache

from ..errors import ThinklessError
from .arithmetic import Arithmetic, NeedsAlgebra
from .boxes import final_answer
from .golds import read_gold, size_fault
from .limits import MAX_CHARACTERS, MEMORY_BYTES
from .matching import matches
from .spelling import normalise
from .supervisor import Supervisor

logger = logging.getLogger(__name__)

_supervisor = Supervisor()
atexit.register(_supervisor.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_supervisor.leave_to_parent)


def grade(response: str, gold: str | float) -> bool:
    """Whether the last box after any `</think>` holds the gold's value."""
    if not isinstance(response, str):
        raise ThinklessError(f"A response must be text, not {type(response).__name__}. Pass the message's content.")
    gold_text, fault = read_gold(gold)
    if fault:
        _warn_of_gold(f"{gold!r:.80}", fault)
        return False
    answer = final_answer(response)
    return answer is not None and len(answer) <= MAX_CHARACTERS and _is_right(answer, gold_text)


def grade_many(responses: Iterable[str], golds: Iterable[str | float]) -> list[bool]:
    """`grade` for each pair."""
    if isinstance(responses, str) or isinstance(golds, str):
        raise ThinklessError("grade_many takes a list of responses and a list of golds. For one pair, use grade.")
    responses, golds = list(responses), list(golds)
    if len(responses) != len(golds):
        raise ThinklessError(f"Got {len(responses)} responses and {len(golds)} golds. Give one gold for each response.")
    return list(map(grade, responses, golds))


def timeout_count() -> int:
    """How many distinct (answer, gold) pairs have run out of time or memory in this process."""
    return _supervisor.timeouts


@lru_cache(maxsize=32_768)
def _is_right(answer: str, gold: str) -> bool:
    if size_fault(answer):
        return False
    text = normalise(answer)
    try:
        return matches(text, gold, Arithmetic())
    except NeedsAlgebra:
        verdict = _supervisor.matches(text, gold)
    except Exception:  # One garbled answer must not end a run of days.
        logger.exception("The grader failed on %.80r, so it counts as wrong against %.80r.", answer, gold)
        return False
    if verdict is None:
        logger.warning(
            "Grading timed out (limits: %g CPU seconds, %d MiB), so %.80r counts as wrong against %.80r. Timeouts: %d.",
            *(_supervisor.cpu_seconds, MEMORY_BYTES >> 20, answer, gold, timeout_count()),
        )
    return bool(verdict)


@lru_cache(maxsize=1024)
def _warn_of_gold(gold: str, fault: str) -> None:
    """Cached, so that it is said once for each gold."""
    logger.warning("Every response is wrong against the gold %s, because %s.", gold, fault)
