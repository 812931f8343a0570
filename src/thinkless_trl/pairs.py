"""`thinkless pairs`: build stage 1's pairs of long and short answers."""

from .cli import run
from .data.pair_config import PairConfig
from .recipes import with_recipe_path


def main(argv: list[str]) -> None:
    from trl import TrlParser

    (config,) = TrlParser(PairConfig, prog="thinkless pairs").parse_args_and_config(with_recipe_path(argv))

    from .data.pair_builder import build_pairs

    print(build_pairs(config))
    print(f"Wrote {config.output_file}")


if __name__ == "__main__":
    run(main)
