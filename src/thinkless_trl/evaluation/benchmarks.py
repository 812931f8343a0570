"""Name and load the benchmarks that a command is given."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.problems import load_problems
from ..data.sources import SHORT_NAMES
from ..errors import ThinklessError

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

PAPER_BENCHMARKS = ("aime_2024", "minerva_algebra", "math_500", "gsm8k")


def load_benchmarks(sources: Iterable[str], split: str | None = None, **options: Any) -> dict[str, Dataset]:
    """A source is what `load_problems` takes, or `NAME=SOURCE`. A file's name, less its ending, names its benchmark."""
    named: dict[str, str] = {}
    for given in [sources] if isinstance(sources, str) else sources:
        name, source = _name(str(given))
        if named.setdefault(name, source) != source:
            raise ThinklessError(f"{named[name]} and {source} are both named {name}. Name each one, as in NAME=FILE.")
    return {name: _load(source, split, options) for name, source in named.items()}


def _name(given: str) -> tuple[str, str]:
    name, _, source = given.partition("=")
    if name and source and not Path(given).exists():
        return name, source
    path = Path(given).expanduser()
    if path.is_file():
        return Path(path.name.removesuffix(".gz")).stem, given
    return path.resolve().name if path.is_dir() else given, given


def _load(source: str, split: str | None, options: dict[str, Any]) -> Dataset:
    if split or source in SHORT_NAMES or Path(source).expanduser().is_file():
        return load_problems(source, split, **options)
    # Left to itself, `load_problems` would take the training split.
    try:
        return load_problems(source, "test", **options)
    except ThinklessError as error:
        dataset = load_problems(source, **options)
        logger.warning("Using the default split of %s, since its test split did not load: %s", source, error)
        return dataset
