"""Seconds and generated tokens to the same held-out reward, against the stock-TRL port.

python -m benchmarks.time_to_reward          both sides with their tuned settings, on both tasks and three seeds
python -m benchmarks.time_to_reward --tune   the search that chose those settings, on other seeds of the first task
"""

import argparse
import json
import math
from statistics import mean, median

from transformers import AutoTokenizer

from benchmarks.peer import stock_port
from benchmarks.toy import TASKS, WORK, Curve, HeldOut, one_quiet_thread, silence, warm_model
from thinkless_trl import DeGRPOTrainer, ThinklessReward
from thinkless_trl.training.toy_runs import ON_A_CPU, toy_rl_config

TUNING_SEEDS, SEEDS = (1, 2), (3, 4, 5)
# Both lie well above the reward of always thinking (0.5 and -0.2), so only a model that chooses gets there.
TARGETS = {"sum": 0.68, "product": -0.14}

# `updates` are made from one rollout, each on `prompts` prompts, and `iterations` times over.
START = {"lr": 4e-4, "alpha": 2.0, "prompts": 16, "group": 4, "updates": 1, "iterations": 1, "micro_batch": None}
SEARCH = {
    "iterations": (1, 2, 4),
    "updates": (1, 4),
    "prompts": (8, 16, 32),
    "lr": (2e-4, 4e-4, 8e-4),
    "alpha": (0.5, 2.0, 8.0),
    "group": (2, 4, 8),
    "micro_batch": (None, 32),
    "continuous_batching": (False, True),
}
TUNED = {"peer": START | {"prompts": 8, "updates": 4}, "ours": START | {"prompts": 32, "iterations": 2}}


def train(side, task, seed, choice, seconds, stop_at_target=False):
    folder = warm_model(task, seed)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    curve = Curve(
        HeldOut(task, tokenizer, 400),
        due=lambda _, now, points: now > 1.15 * points[-1]["seconds"] + 0.5 and now > 2,
        done=lambda points: (
            points[-1]["seconds"] > seconds or (stop_at_target and points[-1]["reward"] >= TARGETS[task])
        ),
    )
    rows = choice["prompts"] * choice["group"]
    micro_batch = min(rows, choice["micro_batch"] or rows)
    settings = {
        "alpha": choice["alpha"],
        "learning_rate": choice["lr"],
        "num_generations": choice["group"],
        "num_iterations": choice["iterations"],
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "steps_per_generation": rows // micro_batch * choice["updates"],
        "use_transformers_continuous_batching": choice.get("continuous_batching", False),
        "lr_scheduler_type": "constant",
        "max_steps": 100_000,
        "max_completion_length": 44,
        "logging_steps": 10,
        "disable_tqdm": True,
        "seed": seed,
    }
    reward, problems, output = curve.counting(ThinklessReward(tokenizer)), TASKS[task].problems(4096, seed), WORK / "rl"
    if side == "peer":
        cache = {"transformers_continuous_batching_config": {"max_memory_percent": 0.05}}
        trainer = stock_port(folder, reward, problems, output, callbacks=[curve], **ON_A_CPU, **settings, **cache)
    else:
        trainer = DeGRPOTrainer(folder, reward, toy_rl_config(output, **settings), problems, callbacks=[curve])
    with silence():
        trainer.train()
    reached = next((point for point in curve.points if point["reward"] >= TARGETS[task]), None)
    return {
        "seconds": reached["seconds"] if reached else math.inf,
        "tokens": reached["generated"] if reached else math.inf,
        "final": mean(point["reward"] for point in curve.points[-2:]),
        "curve": [[round(point[key], 3) for key in ("seconds", "generated", "reward")] for point in curve.points],
    }


def tune(side, budget):
    """One pass of coordinate descent. A candidate is dropped once it has used the best one's total time."""

    def cost(choice, limit):
        total = 0.0
        for seed in TUNING_SEEDS:
            if total < limit:
                total += train(side, "sum", seed, choice, limit - total, stop_at_target=True)["seconds"]
        print(f"{side} {total / len(TUNING_SEEDS):6.1f} s  {choice}", flush=True)
        return total

    best, least = START, cost(START, budget * len(TUNING_SEEDS))
    for name, values in SEARCH.items():
        for value in values:
            ours_refuses = side == "ours" and (name, value) in (("group", 2), ("continuous_batching", True))
            if value != START.get(name, False) and not ours_refuses:
                total = cost(best | {name: value}, min(least, budget * len(TUNING_SEEDS)))
                best, least = (best | {name: value}, total) if total < least else (best, least)
    print(f"best for {side}: {best}")


def compare(tasks, budget):
    for task in tasks:
        runs = {side: [] for side in TUNED}
        for seed in SEEDS:
            for side, choice in TUNED.items():
                # Our side has half the time in which to reach its final reward.
                runs[side].append(train(side, task, seed, choice, budget if side == "peer" else budget / 2))
        (WORK / f"time_to_reward-{task}.json").write_text(json.dumps(runs), encoding="utf-8")
        print(f"\n{task}: to a held-out reward of {TARGETS[task]}, median (each seed)")
        middle = {}
        for side, results in runs.items():
            cells = []
            for name, digits in (("seconds", 1), ("tokens", 0), ("final", 3)):
                values = [result[name] for result in results]
                middle[side, name] = median(values)
                cells.append(
                    f"{name} {median(values):.{digits}f} ({', '.join(f'{each:.{digits}f}' for each in values)})"
                )
            print(f"  {side}  {'   '.join(cells)}")
        sooner, fewer = (middle["peer", name] / middle["ours", name] for name in ("seconds", "tokens"))
        print(f"  {sooner:.1f}x sooner, on {fewer:.1f}x fewer tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tune", nargs="*", choices=list(TUNED))
    parser.add_argument("--tasks", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="the longest that one run may train")
    flags = parser.parse_args()
    one_quiet_thread()
    if flags.tune is None:
        compare(flags.tasks, flags.seconds)
    for name in [] if flags.tune is None else flags.tune or TUNED:
        tune(name, flags.seconds)
