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
@pytest.mark.parametrize("objective", [{"alpha": 0.5}, {"alpha": 4.0, "beta": 0.5, "temperature": 0.7}], ids=str)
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


@pytest.mark.parametrize("alpha", [0.5, 4.0])
def test_later_iterations_clip_the_response_and_take_the_choice_afresh(hybrid_folder, tmp_path, alpha):
    start, tokenizer = leaning_to_think(hybrid_folder)
    recorder, objective = Recorder(tokenizer, 4), {"alpha": alpha, "epsilon": 0.01}
    settings = PLAIN_SGD | {"learning_rate": 0.02, "num_iterations": 3, "max_steps": 3}
    given = {"reward_funcs": recorder}
    trainer = rl_trainer(copy.deepcopy(start), tmp_path, given, **STRATIFIED, **settings, **objective)
    trainer.train()

    expected = copy.deepcopy(start)
    for _ in range(3):
        ascend(expected, stratified_objective(expected, recorder.groups, old=start, **objective), 0.02)
    assert_same_update(trainer.model, expected, start)
    assert trainer.state.log_history[2]["clip_ratio/region_mean"] > 0.01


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
