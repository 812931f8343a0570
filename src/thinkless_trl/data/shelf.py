"""Texts by prompt, kept in a temporary file, so that joining a million rows takes no more memory than a thousand."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator

from .layouts import Messages


def prompt_key(prompt: Messages) -> str:
    """The same for two prompts that differ only in white space."""
    turns = [(turn["role"], " ".join(turn["content"].split())) for turn in prompt]
    return hashlib.blake2b(json.dumps(turns).encode(), digest_size=16).hexdigest()


class Shelf:
    """A key's texts come back in the order in which they were put."""

    def __init__(self) -> None:
        # With no name, SQLite spills to a file that vanishes with the process.
        self._db = sqlite3.connect("")
        self._db.executescript("CREATE TABLE texts (key TEXT, text TEXT); CREATE INDEX by_key ON texts (key)")

    def put(self, key: str, text: str = "") -> None:
        self._db.execute("INSERT INTO texts VALUES (?, ?)", (key, text))

    def get(self, key: str) -> list[str]:
        return [text for (text,) in self._db.execute("SELECT text FROM texts WHERE key = ? ORDER BY rowid", (key,))]

    def take(self, key: str) -> str | None:
        found = self._db.execute(
            "SELECT rowid, text FROM texts WHERE key = ? ORDER BY rowid LIMIT 1", (key,)
        ).fetchone()
        if found is None:
            return None
        self._db.execute("DELETE FROM texts WHERE rowid = ?", (found[0],))
        return found[1]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return self._db.execute("SELECT key, text FROM texts ORDER BY rowid")

    def close(self) -> None:
        self._db.close()
