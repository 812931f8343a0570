"""One default-config step against the stock-TRL port, on the same answers: python -m benchmarks.step [CASE ...]

The model does all its real work, but a hook then replaces its logits with a countdown, so that each row has a scripted
length on both sides. Lengths are log-normal, fitted to real traces and scaled down. Half the rows are long, so that
nearly every row has an advantage and little can be skipped.
"""

import random
import sys
import time
from itertools import product
from statistics import NormalDist

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TrainerCallback

from benchmarks.measure import with_peak_memory
from benchmarks.peer import stock_port
from benchmarks.toy import WORK, one_quiet_thread, silence
from thinkless_trl import DeGRPOConfig, DeGRPOTrainer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Median tokens in DeepSeek-R1's and instruction models' answers to GSM8K and MATH, and their logs' spread.
PROMPT, THINK, SHORT, SPREAD = 70, 1100, 190, 0.7
# Rows, what lengths are divided by, and the micro-batch sizes that each side may choose from.
CASES = {"tiny": (64, 10, (2, 8, 32)), "smollm2": (48, 40, (2, 8)), "smollm2-long": (48, 10, (2,))}
SIDES = {"peer": {}, "peer, static cache": {"cache_implementation": "static"}, "ours": {}}
COUNTDOWN = 100


def script(rows, scale):
    """Each row's length and reward."""
    rng = random.Random(0)
    quantiles = [NormalDist(0, SPREAD).inv_cdf((index + 0.5) / (rows // 2)) for index in range(rows // 2)]
    answers = [
        (max(3, round(median / scale * torch.e**quantile)), reward if rng.random() < 0.8 else -1.0)
        for median, reward in ((THINK, 0.5), (SHORT, 1.0))
        for quantile in quantiles
    ]
    rng.shuffle(answers)
    return zip(*answers, strict=True)


def load(case):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(["<think>", "<short>"])
    if case != "tiny":
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return model, tokenizer
    tokenizer = tokenizer.train_new_from_iterator(map(str, range(100_000)), 300)
    tokenizer.add_tokens(["<think>", "<short>"])
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=2048, num_key_value_heads=2, max_position_embeddings=4096, **sizes)
    return AutoModelForCausalLM.from_config(config), tokenizer


def count_down(model, tokenizer, lengths):
    controls, last = tokenizer.convert_tokens_to_ids(["<think>", "<short>"]), {}
    start = max(COUNTDOWN, controls[1] + 1 if controls[1] < 1000 else 0)

    def replace(_, inputs, logits):
        ids = last["ids"]
        logits.fill_(-1e4)
        if ids.shape[1] > 1:
            logits[:, :, controls] = 0
        else:
            following = start + torch.tensor(lengths) - 3 if ids[0, 0] in controls else ids[:, 0] - 1
            logits[range(len(ids)), 0, torch.where(following >= start, following, tokenizer.eos_token_id)] = 0

    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: last.update(ids=inputs[0]))
    model.get_output_embeddings().register_forward_hook(replace)


class StepClock(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def one_step(case, side, micro_batch):
    """The second step's seconds: the first also allocates the optimiser's state."""
    one_quiet_thread()
    rows, scale, _ = CASES[case]
    (model, tokenizer), (lengths, rewards) = load(case), script(rows, scale)
    count_down(model, tokenizer, lengths)

    def reward(completion_ids, **_):
        assert tuple(map(len, completion_ids)) == lengths
        return list(rewards)

    prompts = Dataset.from_dict({"prompt": [f"{row}" + "7" * max(4, PROMPT // scale) for row in range(rows // 8)]})
    settings = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "max_completion_length": max(lengths),
        "max_steps": 2,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
    } | SIDES[side]
    if side != "ours":
        trainer = stock_port(model, reward, prompts, WORK / "step", 0.001, tokenizer, **settings)
    else:
        trainer = DeGRPOTrainer(model, reward, DeGRPOConfig(str(WORK / "step"), **settings), prompts, None, tokenizer)
    trainer.add_callback(clock := StepClock())
    with silence():
        trainer.train()
    return clock.ends[1] - clock.ends[0]


if __name__ == "__main__":
    for case in sys.argv[1:] or ("tiny", "smollm2"):
        best = {}
        for micro_batch, side in product(CASES[case][2], SIDES):
            seconds, memory = with_peak_memory(one_step, case, side, micro_batch)
            best[side] = min(best.get(side, seconds), seconds)
            print(f"{case}  {side:18}  micro-batch {micro_batch:2}  {seconds:6.1f} s  {memory:6.0f} MiB", flush=True)
        ours = best.pop("ours")
        print(f"{case}: {min(best.values()) / ours:.1f}x faster, each side at its best\n")
