"""Peak memory of one update on a long answer, with a 152K vocabulary: python -m benchmarks.long_answers"""

import warnings

from datasets import Dataset

from benchmarks.measure import with_peak_memory
from benchmarks.toy import WORK, one_quiet_thread, silence
from thinkless_trl import DeGRPOConfig, DeGRPOTrainer, HybridSFTConfig, HybridSFTTrainer
from thinkless_trl.data.toy_model import toy_model, toy_tokenizer

VOCABULARY = 151_936
ONE_UPDATE = {"max_steps": 1, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}


def one_update(stage, tokens):
    one_quiet_thread()
    warnings.simplefilter("ignore")
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["<think>", "<short>"])
    model = toy_model(tokenizer, width=16, layers=1, context=32_768)
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    think, folder = "x" * tokens + "</think>1", str(WORK / "long")
    if stage == "warm-up":
        args = HybridSFTConfig(folder, max_length=32_768, per_device_train_batch_size=2, **ONE_UPDATE)
        pairs = Dataset.from_list([{"prompt": "q", "think": think, "short": "1"}])
        trainer = HybridSFTTrainer(model, args, None, pairs, None, tokenizer)
    else:
        answers = tokenizer([f"<think>{think}<end>", "<short>1<end>"])["input_ids"]
        rollout = {"prompt_ids": [[5]] * 2, "completion_ids": answers, "logprobs": None}
        args = DeGRPOConfig(folder, num_generations=2, per_device_train_batch_size=2, **ONE_UPDATE)
        prompts = Dataset.from_dict({"prompt": ["q"]})
        trainer = DeGRPOTrainer(
            model, lambda **_: [1, 0], args, prompts, None, tokenizer, rollout_func=lambda *_: rollout
        )
    with silence():
        trainer.train()


if __name__ == "__main__":
    for stage in ("warm-up", "DeGRPO"):
        for tokens in (2400, 24_000):
            memory, logits = with_peak_memory(one_update, stage, tokens)[1], tokens * VOCABULARY * 4 / 2**20
            print(
                f"{stage:8} {tokens:6} tokens: peak {memory:5.0f} MiB; full logits alone would be {logits:.0f} MiB",
                flush=True,
            )
