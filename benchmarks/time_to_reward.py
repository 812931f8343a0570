"""Seconds and generated tokens to the same held-out reward, against the stock-TRL port.

python -m benchmarks.time_to_reward          both sides with their tuned settings, on both tasks and five seeds
python -m benchmarks.time_to_reward --tune   search for quicker settings, on other seeds of the first task
"""

import argparse
import json
import math
from contextlib import suppress
from itertools import product
from statistics import mean, median

from transformers import AutoTokenizer

from benchmarks.peer import stock_port
from benchmarks.toy import TASKS, WORK, Curve, HeldOut, one_quiet_thread, silence, warm_model
from thinkless_trl import DeGRPOTrainer, ThinklessReward
from thinkless_trl.errors import ThinklessError
from thinkless_trl.training.toy_runs import ON_A_CPU, toy_rl_config

TUNING_SEEDS, SEEDS = (1, 2, 6, 7), (3, 4, 5, 8, 9)
# Both lie well above the reward of always thinking (0.5 and -0.2), so only a model that chooses gets there.
TARGETS = {"sum": 0.68, "product": -0.14}

# `updates` are made from one rollout, each on `prompts` prompts, and `num_iterations` times over.
SEARCH = {
    "num_iterations": (1, 2, 4, 8),
    "updates": (1, 2, 4, 8),
    "prompts": (4, 8, 16, 32, 64),
    "alpha": (0.125, 0.5, 2.0, 8.0, 32.0),
    "learning_rate": (2e-4, 4e-4, 8e-4, 1.6e-3),
    "num_generations": (2, 4, 8),
    "adam_beta1": (0.9, 0.5, 0.0),
    "warmup_steps": (0, 10),
    "epsilon": (0.2, 0.8),
    "beta": (0.0, 0.04),
    "micro_batch": (None, 16),
    "cache_implementation": (None, "static"),
    "use_transformers_continuous_batching": (False, True),
}
PLAIN = {name: values[0] for name, values in SEARCH.items()} | {"learning_rate": 4e-4, "num_generations": 4}
TUNED = {
    "peer": PLAIN | {"prompts": 8, "updates": 4, "alpha": 0.5, "adam_beta1": 0.5},
    "ours": PLAIN | {"prompts": 8, "updates": 4, "num_iterations": 2, "alpha": 8.0, "adam_beta1": 0.5},
}
# The peer's runs vary so much that a search can miss. So it also gets two settings picked on the reported seeds:
# the quickest, and the one that generated least.
SIDES = TUNED | {
    "peer, quickest": TUNED["peer"] | {"alpha": 2.0, "adam_beta1": 0.9},
    "peer, 4 iterations": TUNED["peer"] | {"alpha": 2.0, "adam_beta1": 0.9, "num_iterations": 4, "learning_rate": 2e-4},
    "ours, 4 iterations": TUNED["ours"] | {"num_iterations": 4},
    "ours, alpha 1": TUNED["ours"] | {"alpha": 1.0},
}


def train(side, task, seed, choice, seconds, stop_at_target=False):
    folder = warm_model(task, seed)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    curve = Curve(
        HeldOut(task, tokenizer, 400),
        due=lambda _, now, points: now > 1.12 * points[-1]["seconds"] + 0.1,
        done=lambda points: (
            points[-1]["seconds"] > seconds or (stop_at_target and points[-1]["reward"] >= TARGETS[task])
        ),
    )
    settings = dict(choice)
    rows = settings.pop("prompts") * choice["num_generations"]
    micro_batch = min(rows, settings.pop("micro_batch") or rows)
    settings |= {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "steps_per_generation": rows // micro_batch * settings.pop("updates"),
        "lr_scheduler_type": "constant_with_warmup",
        "max_steps": 100_000,
        "max_completion_length": 44,
        "logging_steps": 10,
        "disable_tqdm": True,
        "seed": seed,
    }
    reward, problems, output = curve.counting(ThinklessReward(tokenizer)), TASKS[task].problems(4096, seed), WORK / "rl"
    if side.startswith("peer"):
        cache = {"transformers_continuous_batching_config": {"max_memory_percent": 0.05}}
        trainer = stock_port(folder, reward, problems, output, callbacks=[curve], **ON_A_CPU, **settings, **cache)
    else:
        args = toy_rl_config(output, max_short_length=None, **settings)  # The peer has no such limit.
        trainer = DeGRPOTrainer(folder, reward, args, problems, callbacks=[curve])
    with silence():
        trainer.train()
    reached = next((point for point in curve.points if point["reward"] >= TARGETS[task]), None)
    return {
        "seconds": reached["seconds"] if reached else math.inf,
        "tokens": reached["generated"] if reached else math.inf,
        "final": mean(point["reward"] for point in curve.points[-3:]),
        "halfway": mean([point["reward"] for point in curve.points if point["seconds"] <= seconds / 2][-3:]),
        "curve": [[round(point[key], 3) for key in ("seconds", "generated", "reward")] for point in curve.points],
    }


def tune(side, budget):
    """From the side's settings, step each one to a neighbouring value while that is quicker, until none is."""
    costs = {}

    def cost(choice, limit):
        """A run that misses the target counts as the budget. A candidate is dropped once it has used `limit`."""
        key = tuple(choice.values())
        if key not in costs:
            seconds = []
            with suppress(ThinklessError):  # A setting that our side refuses.
                for seed in TUNING_SEEDS:
                    left = min(budget, limit - sum(seconds))
                    if left > 0:
                        seconds.append(min(left, train(side, "sum", seed, choice, left, True)["seconds"]))
            costs[key] = sum(seconds) if len(seconds) == len(TUNING_SEEDS) else math.inf
            changed = {name: value for name, value in choice.items() if value != PLAIN[name]}
            print(f"{side}  {' '.join(f'{each:4.1f}' for each in seconds):19}  {changed}", flush=True)
        return costs[key]

    best, before = TUNED[side], None
    least = cost(best, math.inf)
    while best != before:
        before = best
        for (name, values), direction in product(SEARCH.items(), (1, -1)):
            for value in values[values.index(best[name]) :: direction][1:]:
                total = cost(best | {name: value}, least)
                if total > least - 1e-6:
                    break
                best, least = best | {name: value}, total
    print(f"best for {side}: {best}")


def compare(tasks, budget):
    for task in tasks:
        runs = {side: [] for side in SIDES}
        for seed, (side, choice) in product(SEEDS, SIDES.items()):
            # Our side has half the time in which to reach its final reward.
            runs[side].append(train(side, task, seed, choice, budget if side.startswith("peer") else budget / 2))
        (WORK / f"time_to_reward-{task}.json").write_text(json.dumps(runs), encoding="utf-8")
        print(f"\n{task}: to a held-out reward of {TARGETS[task]}, median (each seed)")
        middle = {}
        for side, results in runs.items():
            cells = []
            for name, digits in (("seconds", 1), ("tokens", 0), ("halfway", 3), ("final", 3)):
                values = [result[name] for result in results]
                middle[side, name] = median(values)
                cells.append(
                    f"{name} {median(values):.{digits}f} ({', '.join(f'{each:.{digits}f}' for each in values)})"
                )
            print(f"  {side:18}  {'   '.join(cells)}")
        for peer in (side for side in SIDES if side.startswith("peer")):
            sooner, fewer = (middle[peer, name] / middle["ours", name] for name in ("seconds", "tokens"))
            print(f"  ours against {peer}: {sooner:.1f}x sooner, on {fewer:.1f}x fewer tokens", flush=True)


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
