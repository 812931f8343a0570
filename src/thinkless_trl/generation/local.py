"""Sample from a model in this process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import ThinklessError
from ..modes import Prompt
from .batching import Row, cache_capacity, cut_batches
from .codec import Codec, CodecSampler, chunks
from .decoding import Decoder, Token
from .picking import pick_tokens
from .sampling import Answer, Choice, Request, Sampling

# How many batches of requests are read ahead and sorted by length.
_LOOKAHEAD = 8


class LocalSampler(CodecSampler):
    """A batch has at most `batch_size` rows, and fewer where its cache could outgrow `max_cache_tokens`.

    By default that follows the free memory.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        name: str | None = None,
        batch_size: int = 128,
        max_cache_tokens: int | None = None,
    ) -> None:
        if batch_size < 1:
            raise ThinklessError(f"`batch_size` must be at least 1, not {batch_size}.")
        self.model, self.batch_size, self.max_cache_tokens = model, batch_size, max_cache_tokens
        self.name: str = name or model.name_or_path or type(model).__name__
        self.codec = Codec(self.name, tokenizer, model.config, model.generation_config.eos_token_id)

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[tuple[int, Answer]]:
        with self._eval_mode():
            for batch in self._batches(requests, sampling):
                choices, steps = self._start(batch, sampling)
                written: list[list[int]] = [[] for _ in batch]
                for step in steps:
                    for row, id_, last in step:
                        written[row].append(id_)
                        if last:
                            yield batch[row].number, self._answer(batch[row], written[row], choices[row])

    def stream(self, request: Request, sampling: Sampling) -> Iterator[Choice | str | Answer]:
        with self._eval_mode():
            [[row]] = self._batches([request], sampling)
            [choice], steps = self._start([row], sampling)
            yield choice
            if not choice.mode:
                yield self.codec.opening(row.prompt, choice)
            ids: list[int] = []
            pieces = DecodeStream(skip_special_tokens=False)
            for [token] in steps:
                is_control = choice.mode and not ids
                ids.append(token.id)
                if not is_control and token.id not in self.codec.end_ids:
                    yield pieces.step(self.codec.tokenizer.backend_tokenizer, token.id) or ""
            yield self._answer(row, ids, choice)

    def log_odds(self, questions: Iterable[Prompt]) -> Iterator[tuple[int, float]]:
        self.codec.require_control()
        with self._eval_mode():
            for batch in self._batches(map(Request, questions), Sampling(max_new_tokens=1)):
                logits = Decoder(self.model, [row.prompt for row in batch]).logits
                yield from zip((row.number for row in batch), self._log_odds(logits), strict=True)

    def _batches(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[list[Row]]:
        capacity = self.max_cache_tokens or cache_capacity(self.model)
        for window in chunks(enumerate(requests), _LOOKAHEAD * self.batch_size):
            prompts = self.codec.encode([request for _, request in window])
            rows = (
                Row(number, request, prompt, self.codec.limit(prompt, sampling))
                for (number, request), prompt in zip(window, prompts, strict=True)
            )
            yield from cut_batches(rows, self.batch_size, capacity)

    def _start(self, batch: Sequence[Row], sampling: Sampling) -> tuple[list[Choice], Iterator[list[Token]]]:
        decoder = Decoder(self.model, [row.prompt for row in batch])
        logits = decoder.logits
        streams = [sampling.random_for(row.number) for row in batch]
        generator = torch.Generator(logits.device).manual_seed(streams[0].getrandbits(63))
        pick = partial(pick_tokens, temperature=sampling.temperature, top_p=sampling.top_p, generator=generator)
        if control := self.codec.control:
            choices = [
                row.request.choose(log_odds, sampling.temperature, stream)
                for row, log_odds, stream in zip(batch, self._log_odds(logits), streams, strict=True)
            ]
            openings = [control.id_of(choice.mode) for choice in choices if choice.mode]
        else:
            choices, openings = [Choice()] * len(batch), pick(logits).tolist()
        return choices, decoder.steps(openings, [row.limit for row in batch], self.codec.end_ids, pick)

    def _log_odds(self, logits: Tensor) -> list[float]:
        control = self.codec.require_control()
        logprobs = logits.log_softmax(-1)[:, [control.think, control.short]]
        return [self.codec.log_odds(think, short) for think, short in logprobs.tolist()]

    def _answer(self, row: Row, ids: list[int], choice: Choice) -> Answer:
        return self.codec.answer(row.prompt, ids, choice, truncated=ids[-1] not in self.codec.end_ids)

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        """A model that a trainer lends goes back as it came."""
        training = [module for module in self.model.modules() if module.training]
        self.model.eval()
        try:
            yield
        finally:
            for module in training:
                module.training = True
