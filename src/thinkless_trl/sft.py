"""`thinkless sft`: stage 1, paired distillation."""

from .cli import run


def main(argv: list[str]) -> None:
    from .data.pair_files import load_pairs
    from .training.flags import DataArguments, parse
    from .training.resume import train_to_the_end
    from .training.sft_config import HybridSFTConfig
    from .training.sft_trainer import HybridSFTTrainer

    data, args, model = parse("sft", DataArguments, HybridSFTConfig, argv)
    with args.main_process_first():
        train_set, eval_set = data.load(load_pairs, args)
    train_to_the_end(HybridSFTTrainer(args=args, train_dataset=train_set, eval_dataset=eval_set, **model))


if __name__ == "__main__":
    run(main)
