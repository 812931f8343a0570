import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.support import user
from thinkless_trl import ThinklessError, load_problems
from thinkless_trl.data import files

GOLDS = ["025", "1/2", "2024-01-02", "2.50", "1,000", "NA", "None", "1e5"]
ROWS = [{"problem": f'Café, "{n}";\nwhy?', "answer": gold} for n, gold in enumerate(GOLDS)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def table(rows=ROWS, header=("problem", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *((row["problem"], row["answer"]) for row in rows)])
    return text.getvalue()


SAVED = {
    "plain.csv": table(),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "EXCEL.CSV": "\ufeff" + table(header=(" Problem", "ANSWER "), quoting=csv.QUOTE_ALL),
    "titled.csv": "Problems, week 3\n\n" + table() + ",\n\n",
    "plain.jsonl": "\n".join(LINES),
    "windows.jsonl": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n",
    "lines.json": "\n".join(LINES),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": "[\n" + ",\n".join(LINES) + "\n]",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_users_save_it_gives_the_same_text(write, name):
    expected = [{"prompt": user(row["problem"]), "answer": row["answer"]} for row in ROWS]
    assert load_problems(write(SAVED[name], name), check_golds=False).to_list() == expected


def test_json_numbers_keep_their_spelling(write):
    spellings = ["25", "2.50", "0.12345678901234567890123", "123456789012345678901234567890", "-0.5"]
    path = write("".join(f'{{"problem": "Q?", "answer": {number}}}\n' for number in spellings))
    assert load_problems(path)["answer"][:] == spellings


def test_gzip(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    assert load_problems(tmp_path / "a.jsonl.gz", check_golds=False)["answer"][:] == GOLDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"problem,answer\nAdd 1, 2 and 3,6\n", "line 2 .*3 cells under 2"),
        ("a.csv", b'problem,answer\nA,1\n"B,2\nC,3\n', "line 3 is not valid CSV"),
        ("a.csv", b"problem,answer,Answer\nA,1,2\n", "more than one column named answer"),
        ("a.csv", "problem,answer\nCafé,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"prompt,answer\n\"[{'role': 'user', 'content': 'A'}]\",1\n", "as Python prints them"),
        ("a.csv", b"problem,answer\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", b'{"problem": "A", "answer": 1}\n\n{"problem": "\\sqrt"}\n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"problem": "A\n{"problem": "B", "answer": 1}\n', "line 1 is not valid JSON"),
        ("a.json", b'["A", "B"]', "row 1 is not a JSON object"),
        pytest.param("a.json", b"[" * 200_000, "nested too deeply", id="nesting"),
        ("a.parquet", b"version https", "Cannot read"),
        ("a.jsonl.gz", b"plain", "Cannot read"),
        ("a.xlsx", b"PK", r"save it as one of \.jsonl"),
    ],
)
def test_a_broken_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ThinklessError, match=message):
        load_problems(tmp_path / name)


def test_an_endless_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(ThinklessError, match="more than 100 characters"):
        load_problems(write([{"problem": "x" * 100, "answer": 1}]))


cell = st.text(st.sampled_from('0 1/.,;|\t"\n\\é\u2028'), min_size=1).filter(lambda text: text == text.strip())


@given(st.lists(st.fixed_dictionaries({"problem": cell, "answer": cell}), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_bytes(table(rows, delimiter=separator).encode())
    assert [row for _, row in files.read_file(path, {"problem"})] == rows
