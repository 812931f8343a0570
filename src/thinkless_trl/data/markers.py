"""Bring each source's answers to one form, and refuse those that would teach the wrong thing."""

from ..modes import END_THINK, SHORT, THINK, Mode, thinks_inside

BEGIN_THOUGHT = "<|begin_of_thought|>"
_SPELLINGS = {
    BEGIN_THOUGHT: THINK,
    "<|end_of_thought|>": END_THINK,
    "<|begin_of_solution|>": "",
    "<|end_of_solution|>": "",
    "<thinking>": THINK,
    "</thinking>": END_THINK,
    "[THINK]": THINK,
    "[/THINK]": END_THINK,
}


class Unusable(Exception):
    """Its message is the reason under which the row is counted as dropped."""


def normalise(text: str, mode: Mode) -> str:
    """A long answer becomes `reasoning\\n</think>\\n\\nanswer`, a short one the bare answer."""
    if "<|begin_of_solution|>" in text and "<|end_of_solution|>" not in text:
        raise Unusable(f"{mode} answer cut off")
    for spelling, marker in _SPELLINGS.items():
        text = text.replace(spelling, marker)
    text = text.strip().removeprefix(SHORT if mode == "short" else THINK).strip()
    if not text:
        raise Unusable(f"no {mode} answer")
    reasoning, closed, answer = (part.strip() for part in text.partition(END_THINK))
    if mode == "short":
        # Qwen3 opens an answer without reasoning with an empty block.
        if closed and reasoning in ("", THINK):
            text = answer
        if thinks_inside(text) or SHORT in text:
            raise Unusable("short answer holds reasoning markers")
        if not text:
            raise Unusable("no short answer")
        return text
    if not closed:
        raise Unusable(f"think answer has no {END_THINK}")
    if not reasoning or not answer:
        raise Unusable(f"think answer is empty {'after' if reasoning else 'before'} {END_THINK}")
    if thinks_inside(reasoning) or thinks_inside(answer) or SHORT in text:
        raise Unusable("think answer repeats a marker")
    return f"{reasoning}\n{END_THINK}\n\n{answer}"
