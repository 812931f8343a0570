"""Eq. 1, eq. 4 and the stratified estimator as weights on plain tensors.

TRL's `grpo` loss is a mean over each answer's T + 1 tokens, which is eq. 1. It takes an advantage for every token, and
its clipped term is linear in a positive factor on the advantage. So eq. 4 needs only other advantages.
"""

from typing import NamedTuple

from torch import Tensor

# So that a mode which is out of favour keeps learning, and can win its problems back.
_LEAST_RESPONSE_WEIGHT = 0.5
# The exact gradient of the choice vanishes with the better mode's probability, so a collapse would be for good.
_LEAST_CONTROL_WEIGHT = 0.1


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

    With Q a mode's mean reward and p the policy's probability of its control token, a prompt's objective becomes

        alpha * (Q_better - Q_worse) * max(p_better, 0.1) * log p_better
        + sum_c max(p_c, 0.5) / (n_c - 1) * sum_i (r_i - Q_c) * mean_t log pi(a_it)          each max held constant

    `opening_probability` is p for the answer's own mode. A NaN reward is left out.
    """
    scored = ~rewards.isnan()
    same_mode = thinks[:, :, None] == thinks[:, None, :]
    peers, rivals = same_mode & scored[:, None, :], ~same_mode & scored[:, None, :]
    count = peers.sum(2).clamp(min=1)
    # Subtracting before summing leaves exactly zero where answers agree, so that they can be skipped.
    gaps = (rewards[:, :, None] - rewards[:, None, :]).nan_to_num()
    response = (gaps * peers).sum(2) / (count - 1).clamp(min=1)
    lead_over_rivals = (gaps * rivals).sum(2) / rivals.sum(2).clamp(min=1)
    mode_lead = (lead_over_rivals[:, None, :] * peers).sum(2) / count

    # The better mode's first answer carries the control term, so the others need no pass for it.
    carrier = scored & ~peers.tril(-1).any(2)
    mode_weight = opening_probability.clamp(min=_LEAST_RESPONSE_WEIGHT)
    control = carrier * mode_lead.clamp(min=0) * opening_probability.clamp(min=_LEAST_CONTROL_WEIGHT)
    return StratifiedTerms(control * count / mode_weight, response, rewards.shape[1] * mode_weight / count)
