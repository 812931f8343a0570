"""Eq. 1, eq. 4 and the stratified estimator as weights on plain tensors.

TRL's `grpo` loss is a mean over each answer's T + 1 tokens, which is eq. 1. It takes an advantage for every token, and
its clipped term is linear in a positive factor on the advantage. So eq. 4 needs only other advantages, not another loss.
"""

from typing import NamedTuple

import torch
from torch import Tensor

WRONG = -1.0


def token_advantages(control: Tensor, response: Tensor, mask: Tensor, alpha: float) -> Tensor:
    """Advantages of shape (answers, tokens) that turn a mean over all tokens into eq. 4.

    `control` and `response` hold one advantage for each answer; in eq. 4 they are the same.
    """
    all_tokens, response_tokens = mask.sum(1), mask[:, 1:].sum(1)
    advantages = (response * all_tokens / response_tokens.clamp(min=1))[:, None].repeat(1, mask.shape[1])
    advantages[:, 0] = alpha * control * all_tokens
    return advantages


def scale_gradient(values: Tensor, factor: Tensor) -> Tensor:
    """The same values, with their gradient multiplied by `factor`."""
    return values.detach() + factor * (values - values.detach())


class StratifiedTerms(NamedTuple):
    """Each is (prompts, answers). An answer's whole loss counts `weight` times in the mean over answers."""

    control: Tensor
    response: Tensor
    weight: Tensor


def stratified_terms(rewards: Tensor, thinks: Tensor, opening_probability: Tensor) -> StratifiedTerms:
    """Weigh answers whose modes were forced. All three arguments are (prompts, answers).

    `opening_probability` is the policy's probability of the answer's own control token. A NaN reward is left out.
    """
    group_size = rewards.shape[1]
    scored = ~rewards.isnan()
    peers = (thinks[:, :, None] == thinks[:, None, :]) & scored[:, None, :]
    count = peers.sum(2).clamp(min=1)
    # Subtracting before summing leaves exactly zero where a mode's answers agree, so that they can be skipped.
    lead = torch.where(peers, rewards[:, :, None] - rewards[:, None, :], 0.0).sum(2)
    response = torch.where(scored, lead / (count - 1).clamp(min=1), 0.0)
    value = rewards - lead / count

    # One answer carries its mode's control term, so the others need no forward pass for it.
    carrier = scored & ~peers.tril(-1).any(2)
    both_scored = carrier.sum(1, keepdim=True) == 2
    floor = value.nan_to_num(WRONG).amin(1, keepdim=True).clamp(max=WRONG)
    control = torch.where(carrier & both_scored, count * (value - floor), 0.0)
    return StratifiedTerms(control, response, group_size * opening_probability / count)
