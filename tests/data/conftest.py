import json
import logging

import datasets
import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture(autouse=True)
def visible_log(monkeypatch):
    """`cli.run` turns propagation off, which would hide the log from `caplog`."""
    monkeypatch.setattr(logging.getLogger("thinkless_trl"), "propagate", True)


@pytest.fixture
def write(tmp_path):
    """Save rows as JSON Lines, or text as it is."""

    def save(content, name="data.jsonl"):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(text.encode())
        return str(tmp_path / name)

    return save
