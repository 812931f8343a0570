"""`thinkless rl`: stage 2, Decoupled GRPO."""

from .cli import run


def main(argv: list[str]) -> None:
    from .training.degrpo_config import DeGRPOConfig
    from .training.degrpo_trainer import DeGRPOTrainer
    from .training.flags import ProblemArguments, parse
    from .training.loading import load_tokenizer
    from .training.resume import train_to_the_end

    data, args, model = parse("rl", ProblemArguments, DeGRPOConfig, argv)
    tokenizer, verifier = load_tokenizer(model["model"], args), data.load_verifier()
    with args.main_process_first():
        train_set, eval_set = data.load(data.problem_reader(tokenizer), args)
    train_to_the_end(
        DeGRPOTrainer(
            args=args,
            train_dataset=train_set,
            eval_dataset=eval_set,
            processing_class=tokenizer,
            verifier=verifier,
            **model,
        )
    )


if __name__ == "__main__":
    run(main)
