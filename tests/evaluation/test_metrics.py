import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinkless_trl.evaluation.metrics import METRIC_PATH, pass_at_1, summarise


def test_one_repeat_gives_wilsons_interval():
    # Newcombe (1998), table I: 81 of 263, and 0 of 20.
    assert pass_at_1([[index < 81] for index in range(263)])[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert pass_at_1([[False]] * 20) == pytest.approx((0, 0, 0.1611), abs=1e-4)


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(2, 8))
def test_repeats_that_agree_do_not_narrow_the_interval(marks, repeats):
    once = pass_at_1([[mark] for mark in marks])
    assert pass_at_1([[mark] * repeats for mark in marks]) == pytest.approx(once)
    assert 0 <= once[1] <= once[0] <= once[2] <= 1


@pytest.mark.parametrize("shape", [(0.2, 0.5), (5, 5), (2, 0.2)])
def test_the_interval_covers_the_true_accuracy(shape):
    rng, covered = random.Random(0), 0
    for _ in range(500):
        chances = [rng.betavariate(*shape) for _ in range(30)]
        _, low, high = pass_at_1([[rng.random() < chance for _ in range(5)] for chance in chances])
        covered += low <= shape[0] / sum(shape) <= high
    assert covered / 500 == pytest.approx(0.95, abs=3.5 * math.sqrt(0.95 * 0.05 / 500))


def test_a_row_worked_by_hand():
    fields = ("problem_index", "text", "opening", "tokens", "truncated", "correct")
    answers = [
        (0, "<think>a</think>b", "think", 10, False, True),
        (0, "<short>a</think>b", "short", 4, False, True),
        (0, "<short>b", "short", 2, False, False),
        (1, "<think>a", "think", 20, True, False),
    ]
    [row] = summarise({"benchmark": "b", "mode": "auto"} | dict(zip(fields, values, strict=True)) for values in answers)
    names = ("accuracy", "tokens", "think_share", "truncated", "thinking_inside_short", "problems", "samples")
    assert [row[name] for name in names] == pytest.approx([1 / 3, 9, 0.5, 0.25, 0.5, 2, 4])


def test_the_evaluate_module_loads_offline(tmp_path, monkeypatch):
    evaluate = pytest.importorskip("evaluate")
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    metric = evaluate.load(METRIC_PATH, cache_dir=str(tmp_path))
    metric.add_batch(predictions=["<short>\\boxed{0.5}", "<think>\\boxed{0.5}"], references=["\\frac{1}{2}"] * 2)
    metric.add(prediction="<think>hm</think>\\boxed{3}", reference="3")
    row = metric.compute(problem_ids=["a", "a", "b"], tokens=[3, 4, 8])
    assert (row["accuracy"], row["tokens"], row["think_share"]) == pytest.approx((0.75, 5, 2 / 3))
