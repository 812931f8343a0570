"""Parse a command's flags and its `--config` file."""

from typing import Any

from .errors import ThinklessError
from .recipes import with_recipe_path


def parse_flags(command: str, argv: list[str], *types: type) -> tuple[Any, ...]:
    """One instance of each dataclass."""
    from trl import TrlParser

    parser = TrlParser(types, prog=f"thinkless {command}", allow_abbrev=False)
    try:
        return parser.parse_args_and_config(with_recipe_path(argv))
    except ValueError as error:
        raise ThinklessError(str(error)) from error
