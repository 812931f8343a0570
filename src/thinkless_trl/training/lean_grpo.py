"""`GRPOTrainer` doing the same sums with less work. It knows nothing of eq. 4.

Where TRL runs a pass for each fixed slice of the rollout, this collects an update's slices, drops what has no gradient,
and cuts the rest by tokens.
"""

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer
from trl import GRPOTrainer

from .base_trainer import HybridTrainerMixin
from .micro_batches import Row, accumulate, share_rows
from .rollout_rows import MicroBatch, collate, filler_row, longest_row, row_length, trained_rows
from .unpadded_scoring import Scores, score_by_length, score_unpadded


class LeanGRPOTrainer(HybridTrainerMixin, GRPOTrainer):
    _step: int
    _buffered_inputs: list[dict[str, Tensor]]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Checkpoints lie between rollouts, so every run starts with a fresh one.
        self._step, self._buffered_inputs, self._last_loaded_step = 0, [], -1
        self._slices: list[dict[str, Tensor]] = []
        return super().train(*args, **kwargs)

    def can_checkpoint(self) -> bool:
        return self._step % (self.args.steps_per_generation * self.num_iterations) == 0

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self._slices:
            self._step_started = time.perf_counter()
        model.train()
        self._slices.append(self._prepare_inputs(inputs))
        self._step += 1
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.accelerator.device)

        slices, self._slices = self._slices, []
        every_token_counts = self.beta != 0 or self._entropy_bonus_enabled or self.aux_loss_enabled
        rows = [row for each in slices for row in trained_rows(each, every_token_counts)]
        budget = self.token_budget(max(map(longest_row, slices)))
        batches = share_rows(self.accelerator, rows, row_length, filler_row(slices[0]), budget)

        def backward(batch_rows: list[Row]) -> Tensor:
            batch = collate(batch_rows, self.accelerator.device)
            # TRL's loss is a mean over the micro-batch, as if each were one slice.
            batch["loss_share"] = torch.tensor(len(batch_rows) / len(slices[0]["advantages"]))
            return Trainer.training_step(self, model, batch, num_items_in_batch)

        loss = accumulate(self.accelerator, model, batches, backward)
        self._metrics["train"]["step_time"].append(time.perf_counter() - self._step_started)
        return loss

    def _prepare_inputs(self, inputs: Any) -> dict[str, Tensor]:
        return inputs if isinstance(inputs, MicroBatch) else super()._prepare_inputs(inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module | Scores,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> Scores:
        """Given `Scores` in place of a model, return them: so TRL's loss can run on a pass that was already made."""
        if isinstance(model, Scores):
            return model
        score = partial(
            score_unpadded,
            partial(super()._get_per_token_logps_and_entropies, model, **options),
            multiple_of=self.pad_to_multiple_of,
            keep_mask=self.aux_loss_enabled,
        )
        if batch_size is None:
            return score(input_ids, attention_mask, logits_to_keep)
        logps = score_by_length(self.accelerator, score, input_ids, attention_mask, logits_to_keep, self.token_budget)
        return Scores(logps, None, None)
