"""Sample through a server's chat endpoint. It needs no tokenizer, and so treats every model as an ordinary one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import openai

from ..errors import ThinklessError
from ..modes import END_THINK, SHORT, THINK, Prompt
from .connection import NO_OTHER_FILTERS, Connection, was_truncated
from .sampling import Answer, Choice, Request, Sampling, as_messages

# Hosted services refuse parameters that OpenAI does not define.
_TAKES_EXTRA_PARAMETERS = ("vllm", "llamacpp", "sglang")


class ChatServerSampler:
    """Reasoning that the server split off is put back, as `<think>…</think>` before the reply."""

    is_hybrid = False

    def __init__(self, connection: Connection) -> None:
        self.connection, self.name = connection, connection.model

    def check(self, questions: Iterable[Prompt]) -> None:
        for question in questions:
            as_messages(question)

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[tuple[int, Answer]]:
        def answer(index: int, request: Request) -> Answer:
            reply = self._create(index, request, sampling).to_dict(warnings=False)
            [choice] = reply["choices"]
            text = "".join(_pieces([choice["message"]]))
            return _answer(text, self.connection.tokens_used([reply]), choice.get("finish_reason"))

        return self.connection.map(answer, requests)

    def stream(self, request: Request, sampling: Sampling) -> Iterator[Choice | str | Answer]:
        parts: list[dict[str, Any]] = []
        text: list[str] = []

        def deltas(events: Iterable[Any]) -> Iterator[dict[str, Any]]:
            for event in events:
                parts.append(event.to_dict(warnings=False))
                yield from (choice["delta"] for choice in parts[-1]["choices"])

        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        with self.connection.errors(), self._create(0, request, sampling, **streaming) as events:
            yield Choice()
            for piece in _pieces(deltas(events)):
                text.append(piece)
                yield piece
        reasons = (choice.get("finish_reason") for part in parts for choice in part["choices"])
        yield _answer("".join(text), self.connection.tokens_used(parts), next(filter(None, reasons), None))

    def log_odds(self, questions: Iterable[Prompt]) -> Iterator[tuple[int, float]]:
        raise _needs_tokenizer()

    def _create(self, index: int, request: Request, sampling: Sampling, **body: Any) -> Any:
        if request.needs_control_tokens:
            raise _needs_tokenizer()
        body |= {
            "model": self.connection.model,
            "messages": as_messages(request.question),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
        }
        if sampling.seed is not None:
            body["seed"] = sampling.random_for(index).getrandbits(31)
        if self.connection.card.get("owned_by") in _TAKES_EXTRA_PARAMETERS:
            body["extra_body"] = NO_OTHER_FILTERS
        create = self.connection.client.chat.completions.create
        try:
            return create(**body, max_tokens=sampling.max_new_tokens)
        except openai.BadRequestError as error:
            if not any(words in error.message for words in ("context length", "max_model_len")):
                raise
        # The limit does not fit after this prompt. Without one, the server uses what room is left.
        return create(**body)


def _pieces(messages: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    reasoning_is_open = False
    for message in messages:
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            yield reasoning if reasoning_is_open else f"{THINK}\n{reasoning.lstrip()}"
            reasoning_is_open = True
        if content := message.get("content"):
            yield END_THINK + content if reasoning_is_open else content
            reasoning_is_open = False


def _answer(text: str, tokens: int, finish_reason: str | None) -> Answer:
    if text.startswith(f"{THINK}\n{SHORT}"):
        # A reasoning parser takes a hybrid model's whole short answer for reasoning.
        text = text.removeprefix(f"{THINK}\n")
    elif END_THINK in text and not text.lstrip().startswith((THINK, SHORT)):
        # The server's template prefilled the opening.
        text = f"{THINK}\n{text}"
    return Answer.of(text, tokens, was_truncated(finish_reason), Choice("short" if text.startswith(SHORT) else None))


def _needs_tokenizer() -> ThinklessError:
    return ThinklessError(
        "A server's chat endpoint gives no P(think) and cannot set the mode. "
        'Use mode "auto", or `server_api` "completions" with the model\'s folder or hub name.'
    )
