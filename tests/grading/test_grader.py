import logging
from decimal import Decimal
from fractions import Fraction

import pytest

from thinkless_trl.errors import ThinklessError
from thinkless_trl.grading import final_answer, grade_many, grader, last_box, unreadable_golds


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"\boxed{1} then \boxed{2}.", "2"),
        (r"<short>\boxed {\frac{1}{2}}", r"\frac{1}{2}"),
        (r"<think>\boxed{1}</think>\fbox{ 2 }", "2"),
        (r"no opening, \boxed{1}</think>\boxed{2}", "2"),
        (r"\boxed{\left\{1\right.}", r"\left\{1\right."),
        (r"\boxed{[0, 1)}", "[0, 1)"),
        (r"$\boxed 7$", "7"),
        (r"$\boxed 7 + 1$", None),
        (r"<think>\boxed{1}", None),
        (r"<think>\boxed{1}</think>Done.", None),
        (r"<think>a</think>\boxed{1}<think>but", None),
        (r"\boxed{1} or \boxed{2", None),
        (r"\boxed{1} or \boxed{ }", None),
        ("It is 1.", None),
    ],
)
def test_final_answer(response, answer):
    assert final_answer(response) == answer


def test_last_box_knows_nothing_of_thinking():
    assert last_box(r"<think>\boxed{1}") == "1"


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (25, "025"),
        (25.0, "25"),
        (0, "0"),
        (0.1, r"\frac{1}{10}"),
        (2e-7, "0.0000002"),
        (1e22, "10^{22}"),
        (Fraction(-1, 3), "-2/6"),
        (Decimal("1.50"), "3/2"),
        (r"Adding up gives $\boxed{12}$.", "12"),
    ],
)
def test_golds_of_other_types(gold, answer):
    assert grade_many([rf"\boxed{{{answer}}}", r"\boxed{99}"], [gold, gold]) == [True, False]


def test_unreadable_golds_are_named_with_their_fault():
    faults = {
        None: "empty",
        " $ $ ": "empty",
        float("nan"): "no answer",
        "???": "no answer",
        ("1", "2"): "tuple",
        r"\frac{1}{2": "braces",
        r"\frac{1}": "argument",
        "3 +": "cut off",
        "\frac{1}{2}": "control character",
        "She has 3 + 4 = 7 eggs.\n#### 7": "worked solution",
        "1" * 2000: "longer than",
        "(" * 30 + "1" + ")" * 30: "nest",
    }
    found = unreadable_golds(["7", *faults])
    assert list(found) == list(range(1, len(faults) + 1))
    assert all(word in reason for word, reason in zip(faults.values(), found.values(), strict=True))


def test_an_unreadable_gold_matches_nothing_and_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING):
        assert grade_many([r"\boxed{?!}"] * 3, ["?!"] * 3) == [False] * 3
    assert caplog.text.count("holds no answer") == 1


@pytest.mark.parametrize(
    ("responses", "golds", "message"),
    [(["a", "b"], ["1"], "2 responses and 1 golds"), ("ab", "12", "use grade"), ([[{"content": "a"}]], ["1"], "text")],
)
def test_misuse_is_explained(responses, golds, message):
    with pytest.raises(ThinklessError, match=message):
        grade_many(responses, golds)


def test_each_distinct_pair_is_graded_once(monkeypatch):
    asked = []
    real = grader._supervisor.matches
    monkeypatch.setattr(grader._supervisor, "matches", lambda *pair: asked.append(pair) or real(*pair))
    responses = [rf"Try {n}: \boxed{{\sqrt{{{8 + n % 2}q}}}}" for n in range(6)]
    assert grade_many(responses, [r"3\sqrt{q}"] * 6) == [False, True] * 3
    assert len(asked) == 2


@pytest.mark.parametrize(("answer", "gold"), [(r"\notin A", "x = 5"), ("f(x,) = (1, 2)", "x = 1, y = 2")])
def test_a_missing_name_is_graded_wrong(answer, gold, caplog):
    assert grade_many([rf"\boxed{{{answer}}}"], [gold]) == [False]
    assert "failed" not in caplog.text


def test_a_fault_in_the_grader_is_logged_and_ends_no_run(monkeypatch, caplog):
    monkeypatch.setattr(grader, "matches", lambda *_: [][0])
    assert grade_many([r"\boxed{90210}"], ["90211"]) == [False]
    assert "The grader failed on '90210'" in caplog.text
