"""Expected gradients, by enumerating every group that a tiny policy can produce."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkless_trl.objective import stratified_terms, token_advantages

ALPHA, GROUP = 0.3, 4
# By mode (think, short) and response.
REWARDS = torch.tensor([[0.5, -1.0], [1.0, -1.0]], dtype=torch.float64)
LENGTHS = torch.tensor([[3, 5], [2, 1]])


def logps(logits):
    """Row 0 of the logits chooses the mode, and rows 1 and 2 each mode's response."""
    every = logits.log_softmax(1)
    return every[0], every[1:]


def trl_objective(logits, modes, responses, control, response, weight):
    """TRL's mean over each answer's tokens, with a response's log-probability spread evenly over its tokens."""
    mode_logp, response_logp = logps(logits)
    lengths = LENGTHS[modes, responses]
    mask = (torch.arange(6) <= lengths[:, None]).double()
    token_logps = torch.cat(
        [mode_logp[modes, None], (response_logp[modes, responses] / lengths)[:, None].repeat(1, 5)], 1
    )
    by_answer = (token_advantages(control, response, mask, ALPHA) * token_logps * mask).sum(1) / mask.sum(1)
    return (weight * by_answer).mean()


def expected_gradients(logits):
    mode_p, response_p = (each.detach().exp() for each in logps(logits))
    eq4 = stratified = 0
    for modes, responses in product(product(range(2), repeat=GROUP), repeat=2):
        modes, responses = torch.tensor(modes), torch.tensor(responses)
        rewards, chance = REWARDS[modes, responses], response_p[modes, responses].prod()
        advantages = rewards - rewards.mean()
        eq4 += chance * mode_p[modes].prod() * trl_objective(logits, modes, responses, advantages, advantages, 1)
        if modes.tolist() == [0, 0, 1, 1]:
            terms = stratified_terms(rewards[None], modes[None] == 0, mode_p[modes][None])
            stratified += chance * trl_objective(logits, modes, responses, *(term[0] for term in terms))
    return gradient(eq4, logits), gradient(stratified, logits)


def gradient(value, logits):
    return torch.autograd.grad(value, logits, retain_graph=True)[0]


@settings(max_examples=8)
@given(st.lists(st.floats(-3, 3), min_size=4, max_size=4), st.floats(-2, 2))
def test_stratified_gradient_and_its_tie_to_eq_4(values, lean):
    """While each mode has a probability of 0.1 or more."""
    logits = torch.tensor([lean, 0, *values], dtype=torch.float64).view(3, 2).requires_grad_()
    eq4, stratified = expected_gradients(logits)

    mode_p, response_p = (each.exp() for each in logps(logits))
    p, q = mode_p.detach(), (response_p * REWARDS).sum(1).detach()
    response_terms = (response_p * (REWARDS - q[:, None]) / LENGTHS).sum(1)
    on_policy = gradient(ALPHA * mode_p @ q + p @ response_terms, logits)
    from_the_floor = gradient((p.clamp(min=0.5) - p) @ response_terms, logits)
    torch.testing.assert_close(stratified, on_policy + from_the_floor)

    from_lengths = gradient((p * (q - p @ q)) @ (response_p / LENGTHS).sum(1), logits)
    torch.testing.assert_close(eq4, (GROUP - 1) / GROUP * (stratified - from_the_floor + from_lengths))


def test_a_mode_that_has_died_out_can_come_back():
    thinks, chances = torch.tensor([[True, True, False, False]]), torch.tensor([[1, 1, 1e-9, 1e-9]])
    terms = stratified_terms(torch.tensor([[0.5, 0.5, 1, 1]]), thinks, chances)
    assert (terms.control * terms.weight / 4).tolist() == [pytest.approx([0, 0, 0.1 * 0.5, 0])]


@given(st.floats(-5, 5, width=32), st.floats(-5, 5, width=32), st.floats(0, 1))
def test_answers_that_agree_have_exactly_no_response_advantage(think_reward, short_reward, p_think):
    thinks = torch.tensor([[True] * 2 + [False] * 6])
    terms = stratified_terms(
        torch.where(thinks, think_reward, short_reward), thinks, torch.where(thinks, p_think, 1 - p_think)
    )
    assert not terms.response.any()
    assert terms.control.count_nonzero() <= (think_reward != short_reward)


def test_unscored_answers_are_left_out():
    thinks, chances = torch.tensor([[True, True, False, False, False]] * 2), torch.full((2, 5), 0.5)
    terms = stratified_terms(
        torch.tensor([[0.5, -1, torch.nan, 1, 1], [torch.nan, torch.nan, 1, -1, 1]]), thinks, chances
    )
    assert (terms.control * terms.weight / 5).tolist() == [pytest.approx([0, 0, 0, 0.5 * 1.25, 0]), [0] * 5]
    assert terms.response.tolist() == [[1.5, -1.5, 0, 0, 0], [0, 0, 1, -2, 1]]
