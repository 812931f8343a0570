"""Cut requests into batches whose key-value cache fits in memory even if every answer runs to its limit."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedModel

from .sampling import Request

# Bounds the activations of a batch's first forward pass.
MAX_PREFILL_TOKENS = 32768


class Row(NamedTuple):
    number: int
    request: Request
    prompt: list[int]
    limit: int


def cut_batches(rows: Iterable[Row], max_rows: int, max_cache_tokens: int) -> Iterator[list[Row]]:
    """Similar lengths go together, to save padding, and so do equal prompts, which are read once."""
    batch: list[Row] = []
    distinct = longest = 0
    for row in sorted(rows, key=lambda row: (len(row.prompt), row.prompt)):
        width = len(row.prompt)
        distinct += not batch or row.prompt != batch[-1].prompt
        longest = max(longest, row.limit)
        fits = (len(batch) + 1) * (width + longest) <= max_cache_tokens and distinct * width <= MAX_PREFILL_TOKENS
        if batch and (len(batch) == max_rows or not fits):
            yield batch
            batch, distinct, longest = [], 1, row.limit
        batch.append(row)
    if batch:
        yield batch


def cache_capacity(model: PreTrainedModel) -> int:
    """How many tokens fit in 70% of the GPU's free memory, or in a quarter of the machine's."""
    if model.device.type == "cuda":
        reusable = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
        room = 0.7 * (torch.cuda.mem_get_info(model.device)[0] + reusable)
    else:
        room = 0.25 * psutil.virtual_memory().available
    return int(room / bytes_per_token(model))


def bytes_per_token(model: PreTrainedModel) -> int:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    stored_heads = config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads)
    # The cache keeps an eighth spare, and attention expands one layer's keys and values to every head.
    return int(2 * (1.125 * stored_heads + heads) * head_size * model.dtype.itemsize)
