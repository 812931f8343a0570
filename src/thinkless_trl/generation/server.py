"""Sample through a server's completions endpoint, with token ids made here.

The server's chat template and reasoning parser play no part, so the answers are those of a local model.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import ThinklessError
from ..modes import END_THINK, THINK, Prompt
from .codec import Codec
from .connection import NO_OTHER_FILTERS, Connection, was_truncated
from .sampling import Answer, Choice, Request, Sampling

# The most that vLLM gives by default.
_TOP_LOGPROBS = 20


class ServerSampler:
    """A hybrid model takes two requests an answer: one token for the odds, then the rest in the mode chosen here."""

    def __init__(self, connection: Connection, codec: Codec) -> None:
        self.connection, self.codec, self.name = connection, codec, codec.name
        # The server may have been started with a shorter context than the model's, or an extended one.
        codec.context = connection.card.get("max_model_len") or codec.context

    @property
    def is_hybrid(self) -> bool:
        return self.codec.control is not None

    def check(self, questions: Iterable[Prompt]) -> None:
        self.codec.check(questions)

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[tuple[int, Answer]]:
        def answer(index: int, job: tuple[Request, list[int]]) -> Answer:
            request, prompt = job
            choice, ids, body = self._plan(index, request, prompt, sampling)
            if not body["max_tokens"]:
                return self.codec.answer(prompt, ids, choice, truncated=True)
            reply = self.connection.client.completions.create(**body).to_dict(warnings=False)
            return self._answer(prompt, ids, choice, [reply])

        return self.connection.map(answer, ((request, *self.codec.encode([request])) for request in requests))

    def stream(self, request: Request, sampling: Sampling) -> Iterator[Choice | str | Answer]:
        [prompt] = self.codec.encode([request])
        with self.connection.errors():
            choice, ids, body = self._plan(0, request, prompt, sampling)
            yield choice
            if not choice.mode:
                yield self.codec.opening(prompt, choice)
            if not body["max_tokens"]:
                yield self.codec.answer(prompt, ids, choice, truncated=True)
                return
            parts = []
            create = self.connection.client.completions.create
            with create(**body, stream=True, stream_options={"include_usage": True}) as events:
                for event in events:
                    parts.append(event.to_dict(warnings=False))
                    yield from (piece.text for piece in event.choices)
        yield self._answer(prompt, ids, choice, parts)

    def log_odds(self, questions: Iterable[Prompt]) -> Iterator[tuple[int, float]]:
        self.codec.require_control()
        prompts = (self.codec.encode([Request(question)])[0] for question in questions)
        return self.connection.map(lambda _, prompt: self._log_odds(prompt), prompts)

    def _plan(
        self, index: int, request: Request, prompt: list[int], sampling: Sampling
    ) -> tuple[Choice, list[int], dict[str, Any]]:
        """The choice, its control token if any, and the request for what follows."""
        rng = sampling.random_for(index)
        choice = request.choose(self._log_odds(prompt), sampling.temperature, rng) if self.is_hybrid else Choice()
        ids = [self.codec.require_control().id_of(choice.mode)] if choice.mode else []
        body = {
            "model": self.connection.model,
            "prompt": prompt + ids,
            "max_tokens": self.codec.limit(prompt, sampling) - len(ids),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": None if sampling.seed is None else rng.getrandbits(31),
            "extra_body": NO_OTHER_FILTERS
            | {
                "stop_token_ids": sorted(self.codec.end_ids),
                "return_token_ids": True,
                # Keep a special `</think>` in the text: vLLM's way, then llama.cpp's.
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
                "preserved_tokens": [THINK, END_THINK],
            },
        }
        return choice, ids, {key: value for key, value in body.items() if value is not None}

    def _answer(self, prompt: list[int], ids: list[int], choice: Choice, parts: list[dict[str, Any]]) -> Answer:
        """`parts` is one reply, or the events of a streamed one."""
        pieces = [piece for part in parts for piece in part["choices"]]
        truncated = was_truncated(next(filter(None, (piece.get("finish_reason") for piece in pieces)), None))
        if written := [id_ for piece in pieces for id_ in piece.get("token_ids") or ()]:
            return self.codec.answer(prompt, ids + written, choice, truncated)
        text = self.codec.opening(prompt, choice) + "".join(piece["text"] for piece in pieces)
        return Answer.of(text, len(ids) + self.connection.tokens_used(parts), truncated, choice)

    def _log_odds(self, prompt: list[int]) -> float:
        control = self.codec.require_control()
        wanted = [control.think, control.short]
        # With these settings a server's raw and processed log-probabilities are the same.
        reply = self.connection.client.completions.create(
            model=self.connection.model,
            prompt=prompt,
            max_tokens=1,
            temperature=1,
            top_p=1,
            logprobs=_TOP_LOGPROBS,
            extra_body=NO_OTHER_FILTERS | {"logprob_token_ids": wanted, "return_tokens_as_token_ids": True},
        )
        listed = self._first_logprobs(reply.choices[0].to_dict(warnings=False).get("logprobs") or {})
        if not any(id_ in listed for id_ in wanted):
            raise ThinklessError(
                f"The server at {self.connection.url} lists neither control token among the likeliest first tokens. "
                f"Check that it serves {self.name} and returns `logprobs`."
            )
        # A token that the server leaves out is at most as likely as the last one listed.
        return self.codec.log_odds(*(listed.get(id_, min(listed.values())) for id_ in wanted))

    def _first_logprobs(self, logprobs: dict[str, Any]) -> dict[int, float]:
        """llama.cpp gives `content` with ids, vLLM keys like `token_id:7`, and other servers the tokens' text."""
        if content := logprobs.get("content"):
            return {entry["id"]: entry["logprob"] for entry in content[0]["top_logprobs"]}
        to_id = self.codec.tokenizer.convert_tokens_to_ids
        return {
            int(token.removeprefix("token_id:")) if token.startswith("token_id:") else to_id(token): logprob
            for token, logprob in (logprobs.get("top_logprobs") or [{}])[0].items()
        }
