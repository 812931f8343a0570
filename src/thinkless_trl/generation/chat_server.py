"""Sample through a server's chat endpoint. It needs no tokenizer, and so treats every model as an ordinary one."""

from collections.abc import Iterable, Iterator
from itertools import tee
from typing import Any

import openai

from ..errors import ThinklessError
from ..modes import END_THINK, SHORT, THINK, Prompt
from .connection import NO_OTHER_FILTERS, Connection, choices_of, was_truncated
from .sampling import Answer, Choice, Request, Sampling, as_messages

# Hosted services refuse parameters that OpenAI does not define.
_TAKES_EXTRA_PARAMETERS = ("vllm", "llamacpp", "sglang")


class ChatServerSampler:
    """Reasoning that the server split off is put back, as `<think>…</think>` before the reply."""

    is_hybrid = False

    def __init__(self, connection: Connection) -> None:
        self.connection, self.name = connection, connection.model

    def check(self, questions: Iterable[Prompt], room: int = 1) -> None:
        for question in questions:
            as_messages(question)

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[tuple[int, Answer]]:
        def answer(index: int, request: Request) -> Answer:
            return self._answer(list(self._post(index, request, sampling, stream=False)))

        return self.connection.map(answer, requests)

    def stream(self, request: Request, sampling: Sampling) -> Iterator[Choice | str | Answer]:
        with self.connection.errors():
            shown, kept = tee(self._post(0, request, sampling, stream=True))
            yield Choice()
            yield from _pieces(shown)
            yield self._answer(list(kept))

    def log_odds(self, questions: Iterable[Prompt]) -> Iterator[tuple[int, float]]:
        raise _needs_tokenizer()

    def _post(self, index: int, request: Request, sampling: Sampling, stream: bool) -> Iterator[dict[str, Any]]:
        if request.needs_control_tokens:
            raise _needs_tokenizer()
        body = (NO_OTHER_FILTERS if self.connection.card.get("owned_by") in _TAKES_EXTRA_PARAMETERS else {}) | {
            "messages": as_messages(request.question),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": None if sampling.seed is None else sampling.random_for(index).getrandbits(31),
        }
        try:
            return self.connection.post("/chat/completions", body | {"max_tokens": sampling.max_new_tokens}, stream)
        except openai.BadRequestError as error:
            if not any(words in error.message for words in ("context length", "max_model_len")):
                raise
        # The limit does not fit after this prompt. Without one, the server uses what room is left.
        return self.connection.post("/chat/completions", body, stream)

    def _answer(self, parts: list[dict[str, Any]]) -> Answer:
        text, truncated = "".join(_pieces(parts)), was_truncated(parts)
        if text.startswith(f"{THINK}\n{SHORT}"):
            # A reasoning parser takes a hybrid model's whole short answer for reasoning.
            text = text.removeprefix(f"{THINK}\n")
        elif END_THINK in text and not text.lstrip().startswith((THINK, SHORT)):
            # The server's template prefilled the opening.
            text = f"{THINK}\n{text}"
        choice = Choice("short" if text.startswith(SHORT) else None)
        return Answer.of(text, self.connection.tokens_used(parts), truncated, choice)


def _pieces(parts: Iterable[dict[str, Any]]) -> Iterator[str]:
    reasoning_is_open = False
    for choice in choices_of(parts):
        message = choice.get("message") or choice.get("delta") or {}
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            yield reasoning if reasoning_is_open else f"{THINK}\n{reasoning.lstrip()}"
            reasoning_is_open = True
        if content := message.get("content"):
            yield END_THINK + content if reasoning_is_open else content
            reasoning_is_open = False


def _needs_tokenizer() -> ThinklessError:
    return ThinklessError(
        "A server's chat endpoint gives no P(think) and cannot set the mode. "
        'Use mode "auto", or `server_api` "completions" with the model\'s folder or hub name.'
    )
