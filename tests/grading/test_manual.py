import re
from pathlib import Path

from thinkless_trl.grading import grade

MANUAL = (Path(__file__).parents[2] / "docs" / "grading.md").read_text(encoding="utf-8")


def test_the_table_of_kinds_is_true():
    table = MANUAL.partition("| Kind |")[2].partition("\n\n")[0].splitlines()[2:]
    assert table
    for row in table:
        (gold,), right, wrong = (re.findall("`(.+?)`", cell) for cell in row.split(" | ")[1:])
        assert [answer for answer in right + wrong if grade(rf"\boxed{{{answer}}}", gold)] == right
