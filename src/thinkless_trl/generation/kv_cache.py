"""A key-value cache that is not copied for every new token or every finished row."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer


class _InPlaceLayer(DynamicLayer):
    """Writes into buffers with room to spare, where `DynamicLayer` concatenates. `keys` and `values` are views."""

    keys: Tensor
    values: Tensor
    is_initialized: bool

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._buffers = [key_states[:, :, :0], value_states[:, :, :0]]
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if end > self._buffers[0].shape[2]:
            spare = 16 + end // 8
            self._buffers = [
                torch.nn.functional.pad(old, (0, 0, 0, end + spare - old.shape[2])) for old in self._buffers
            ]
        self._buffers[0][:, :, start:end] = key_states
        self._buffers[1][:, :, start:end] = value_states
        self._expose(end)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.get_seq_length()
        if not length:
            return
        index = beam_idx.to(self.keys.device)
        if len(index) > len(self.keys):
            self._buffers = [buffer[index] for buffer in self._buffers]
        else:
            moved = (index != torch.arange(len(index), device=index.device)).nonzero()[:, 0]
            for buffer in self._buffers:
                buffer[moved] = buffer[index[moved]]
            self._buffers = [buffer[: len(index)] for buffer in self._buffers]
        self._expose(length)

    def _expose(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def new_cache(config: PreTrainedConfig) -> DynamicCache:
    """Sliding-window and recurrent layers keep their own kind of cache."""
    cache = DynamicCache(config=config)
    cache.layers = [_InPlaceLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache
