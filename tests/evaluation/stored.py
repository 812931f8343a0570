"""Evaluation and run folders with known content."""

import json

from thinkless_trl.evaluation.store import write_evaluation


def sample(index, mode, correct=True, tokens=10, repeat=0, benchmark="easy", probability=None, **changes):
    opening = mode if mode != "auto" else None if probability is None else "think" if probability >= 0.5 else "short"
    return {
        "benchmark": benchmark,
        "problem_index": index,
        "repeat": repeat,
        "mode": mode,
        "problem": f"{benchmark} problem {index}",
        "gold": "1",
        "text": f"{mode} answer {repeat}",
        "answer": "1" if correct else "2",
        "opening": opening,
        "think_probability": probability,
        "tokens": tokens,
        "truncated": False,
        "correct": correct,
    } | changes


def save_hybrid(folder, benchmarks=("easy",), modes=("auto", "think", "short"), model="hybrid", **changes):
    """Twenty problems a benchmark. Thinking is always right, in 100 tokens. Short answers take 10, and are right on
    the first ten problems, where P(think) is 0.1, and on one repeat in two of the rest, where it is 0.9."""
    samples = []
    for benchmark in benchmarks:
        for index in range(20):
            for mode in modes:
                thinks = mode == "think" or (mode == "auto" and index >= 10)
                for repeat in range(2):
                    correct, probability = thinks or index < 10 or repeat == 0, 0.1 if index < 10 else 0.9
                    samples.append(
                        sample(index, mode, correct, 100 if thinks else 10, repeat, benchmark, probability, **changes)
                    )
    write_evaluation(folder, model, {"temperature": 0.6}, samples)
    return folder


def save_run(folder, rows):
    folder.mkdir(parents=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    return folder
