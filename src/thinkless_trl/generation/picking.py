"""Draw the next token from logits, with the same distribution as `generate` and without sorting the vocabulary."""

import torch
from torch import Tensor


def pick_tokens(
    logits: Tensor, temperature: float = 1.0, top_p: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """One token id for each row. Temperature 0 takes the most likely one."""
    if temperature == 0:
        return logits.argmax(-1)
    probabilities = torch.softmax(logits / temperature, -1)
    picked = _draw(probabilities, generator)
    rows = torch.arange(len(picked), device=picked.device)
    while top_p < 1:
        # A token is outside the nucleus when the likelier ones already hold `top_p`. So is every token below it.
        likelier = probabilities * (probabilities > probabilities.gather(1, picked[rows, None]))
        outside = likelier.sum(-1) >= top_p
        if not outside.any():
            break
        rows, probabilities = rows[outside], likelier[outside]
        picked[rows] = _draw(probabilities, generator)
    return picked


def _draw(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    if weights.device.type != "cpu":
        return torch.multinomial(weights, 1, generator=generator)[:, 0]
    # On a CPU `multinomial` is slow, because it draws a random number for every token of the vocabulary.
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("The model's logits hold NaN or infinity; its weights have probably diverged.")
    point = torch.rand(len(weights), 1, dtype=torch.float64, generator=generator) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point, right=True)[:, 0]
