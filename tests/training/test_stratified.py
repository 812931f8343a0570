import copy

import pytest
import torch

from tests.training.support import (
    PLAIN_SGD,
    Recorder,
    ascend,
    assert_same_update,
    encode,
    load,
    problems,
    rl_trainer,
    stratified_objective,
)

STRATIFIED = {"mode_sampling": "stratified"}


def leaning_to_think(folder):
    model, tokenizer = load(folder)
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids("<think>")] *= 1.2
    return model, tokenizer


@pytest.mark.parametrize("group", [4, 8])
@pytest.mark.parametrize("objective", [{"alpha": 0.5}, {"alpha": 2.0, "beta": 0.5, "temperature": 0.7}], ids=str)
def test_update_is_the_stratified_estimator(hybrid_folder, tmp_path, objective, group):
    start, tokenizer = leaning_to_think(hybrid_folder)
    recorder = Recorder(tokenizer, group)
    cut = {"num_generations": group, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2 * group}
    given = {"reward_funcs": recorder}
    trainer = rl_trainer(copy.deepcopy(start), tmp_path, given, **STRATIFIED, **PLAIN_SGD, **objective, **cut)
    trainer.train()

    think = trainer.control_tokens.think
    assert [sum(ids[0] == think for ids, _ in answers) for _, answers in recorder.groups] == [2] * 4
    expected = copy.deepcopy(start)
    ascend(expected, stratified_objective(expected, recorder.groups, load(hybrid_folder)[0], **objective))
    assert_same_update(trainer.model, expected, start)


def test_clipping_holds_the_choice_within_reach_of_the_rollout(hybrid_folder, tmp_path):
    _, tokenizer = load(hybrid_folder)
    think = tokenizer.convert_tokens_to_ids("<think>")
    given = {"reward_funcs": lambda completion_ids, **_: [float(ids[0] == think) for ids in completion_ids]}
    chances = {}
    for epsilon in (0.1, 10.0):
        settings = PLAIN_SGD | {"learning_rate": 0.01, "num_iterations": 12, "max_steps": 12, "alpha": 1.0}
        trainer = rl_trainer(hybrid_folder, tmp_path, given, epsilon=epsilon, **STRATIFIED, **settings)
        trainer.train()
        chances[epsilon] = trainer.model(torch.tensor([encode(tokenizer, "7")])).logits[0, -1].softmax(0)[think].item()
    assert 0.5 < chances[0.1] < 0.65 < chances[10.0]


def test_logs_and_evaluation_describe_the_policy_not_the_forced_mix(hybrid_folder, tmp_path):
    model, tokenizer = leaning_to_think(hybrid_folder)
    both = tokenizer.convert_tokens_to_ids(["<think>", "<short>"])
    p_think, p_short = model(torch.tensor([encode(tokenizer, "7")])).logits[0, -1].softmax(0)[both].tolist()
    assert p_think > 0.7
    given = {
        "verifier": lambda response, answer: True,
        "train_dataset": problems(["7"] * 2),
        "eval_dataset": problems(["7"] * 8),
    }
    trainer = rl_trainer(model, tmp_path, given, num_generations=8, per_device_eval_batch_size=64, **STRATIFIED)
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["think_share"] == pytest.approx(p_think, abs=1e-4)
    assert log["reward"] == log["rewards/ThinklessReward/mean"] == pytest.approx(0.5 * p_think + p_short, abs=0.02)
    assert trainer.evaluate()["eval_think_share"] == pytest.approx(p_think, abs=0.15)
