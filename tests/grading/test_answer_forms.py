from collections import defaultdict
from pathlib import Path

import pytest

from thinkless_trl.grading import grade, unreadable_golds


def read_forms():
    forms = defaultdict(list)
    for line in (Path(__file__).parent / "answer_forms.txt").read_text(encoding="utf-8").splitlines():
        mark, text = line[:1], line[2:]
        if mark == "#":
            kind = text
        elif mark == "=":
            gold = text
        elif mark:
            forms[kind] += [(gold, answer, mark == "+") for answer in text.split(" ‖ ")]
    return forms


FORMS = read_forms()


@pytest.mark.parametrize("kind", FORMS)
def test_each_form_gets_its_label(kind):
    cases = FORMS[kind]
    assert [case for case in cases if grade(rf"So \boxed{{{case[1]}}}.", case[0]) != case[2]] == []
    assert unreadable_golds(gold for gold, _, _ in cases) == {}
