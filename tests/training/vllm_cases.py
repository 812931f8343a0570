"""Tests that need the stand-in `vllm` on the path before TRL is imported. `test_vllm.py` runs them in a new process."""

import contextlib
import copy
import sys
import threading

import pytest
from peft import LoraConfig
from transformers import TrainerCallback
from trl.generation import vllm_client
from vllm.server import Server

from tests.processes import free_port, launch_two
from tests.training.cpu_cluster import OWN_SAMPLES_ALPHA, recorded_groups, train_on_own_samples
from tests.training.support import (
    PLAIN_SGD,
    Recorder,
    ascend,
    assert_same_update,
    load,
    paper_objective,
    problems,
    rl_trainer,
    stratified_objective,
)
from thinkless_trl import DeGRPOTrainer, HybridModel, ThinklessError
from thinkless_trl.data.toy_tasks import DIGIT_SUM
from thinkless_trl.training import rollouts, run_record
from thinkless_trl.training.toy_runs import toy_rl_config, warm_up_toy

OBJECTIVES = {"policy": paper_objective, "stratified": stratified_objective}


def allow_weight_sync_from_a_cpu(patch):
    patch(vllm_client.VLLMClient, "_check_weight_transfer", lambda self, device: device)


@pytest.fixture(autouse=True)
def quick_cpu_client(monkeypatch):
    allow_weight_sync_from_a_cpu(monkeypatch.setattr)
    monkeypatch.setattr(vllm_client.Retry, "get_backoff_time", lambda self: 0)


@contextlib.contextmanager
def serving(folder, **options):
    with Server(folder, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def through(server):
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_port": server.server_port}


@pytest.mark.parametrize("mode_sampling", OBJECTIVES)
@pytest.mark.parametrize("vllm_mode", ["server", "colocate"])
def test_update_and_limits(hybrid_folder, tmp_path, monkeypatch, vllm_mode, mode_sampling):
    monkeypatch.setattr(rollouts, "_PROMPTS_A_REQUEST", 5)
    start, tokenizer = load(hybrid_folder)
    recorder, objective = Recorder(tokenizer, 4), {"alpha": 0.5, "temperature": 0.8}
    with serving(hybrid_folder) as server:
        settings = through(server) | {"vllm_mode": vllm_mode, "mode_sampling": mode_sampling, "max_short_length": 5}
        trainer = rl_trainer(hybrid_folder, tmp_path, {"reward_funcs": recorder}, **PLAIN_SGD, **settings, **objective)
        trainer.train()

    expected = copy.deepcopy(start)
    ascend(expected, OBJECTIVES[mode_sampling](expected, recorder.groups, **objective))
    assert_same_update(trainer.model, expected, start)
    tokens, log = trainer.control_tokens, trainer.state.log_history[0]
    assert max(len(ids) for ids in recorder.answers if ids[0] == tokens.short) == 5
    assert min(len(ids) for ids in recorder.answers if ids[0] == tokens.think) > 5
    assert [log["think/importance_ratio"], log["short/importance_ratio"]] == pytest.approx([1, 1], abs=1e-4)
    assert all(len(request["prompt"]) <= 5 for request in server.requests)


@pytest.mark.parametrize("sync", ["full", "merged lora", "adapter"])
def test_the_server_samples_from_the_latest_weights(hybrid_folder, tmp_path, sync):
    given = {} if sync == "full" else {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)}
    with serving(hybrid_folder, lora=sync == "adapter") as server:
        trainer = rl_trainer(hybrid_folder, tmp_path, given, max_steps=3, learning_rate=3e-3, **through(server))
        trainer.train()
    assert server.engine.syncs == 3
    assert trainer.state.log_history[2]["sampling/sampling_logp_difference/max"] < 1e-3


def test_skipped_answers_do_not_look_like_another_model(hybrid_folder, tmp_path):
    given = {"reward_funcs": lambda prompts, **_: [1.0] * len(prompts), "eval_dataset": problems()}
    with serving(hybrid_folder) as server:
        trainer = rl_trainer(hybrid_folder, tmp_path, given, num_iterations=2, **through(server))
        assert trainer.evaluate()["eval_think/importance_ratio"] == pytest.approx(1, abs=1e-3)
        trainer.train()
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-3


def test_a_server_that_is_down(hybrid_folder, tmp_path):
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_port": free_port(), "vllm_server_timeout": 0}
    with pytest.raises(ThinklessError, match="does not answer"):
        rl_trainer(hybrid_folder, tmp_path, **settings)


def test_a_server_with_another_model_or_too_short_a_context(hybrid_folder, tmp_path):
    load(hybrid_folder)[0].save_pretrained(tmp_path / "other")
    with serving(tmp_path / "other") as server, pytest.raises(ThinklessError, match=r"serves .*other"):
        rl_trainer(hybrid_folder, tmp_path, **through(server))
    with serving(hybrid_folder, context=100) as server, pytest.raises(ThinklessError, match="--max-model-len 120"):
        rl_trainer(hybrid_folder, tmp_path, max_completion_length=100, **through(server))


def test_other_base_weights_under_the_same_name(hybrid_folder, tmp_path):
    other, _ = load(hybrid_folder)
    other.lm_head.weight.data *= 0.05
    other.save_pretrained(tmp_path / hybrid_folder.name)
    given = {"peft_config": LoraConfig(target_modules="all-linear")}
    with serving(tmp_path / hybrid_folder.name, lora=True) as server:
        settings = {"max_completion_length": 20, "max_think_truncation": 1, "beta": 0.1}
        with pytest.raises(ThinklessError, match="samples from other weights"):
            rl_trainer(hybrid_folder, tmp_path, given, **settings, **through(server)).train()


def test_a_server_that_dies_leaves_the_last_checkpoint_whole(hybrid_folder, tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    with serving(hybrid_folder) as server:

        class Killer(TrainerCallback):
            def on_save(self, args, state, control, **_):
                if state.global_step == 2:
                    server.shutdown()
                    server.server_close()

        trainer = rl_trainer(hybrid_folder, tmp_path, {"callbacks": [Killer()]}, **settings, **through(server))
        with pytest.raises(ThinklessError, match="does not answer"):
            trainer.train()
    assert run_record.last_whole_checkpoint(tmp_path).name == "checkpoint-2"
    with serving(hybrid_folder) as server:
        assert rl_trainer(hybrid_folder, tmp_path, **settings, **through(server)).train(True).global_step == 4
    assert server.engine.syncs == 2


@pytest.mark.slow
def test_the_demo_task_is_learned_through_the_server(tmp_path):
    warm = warm_up_toy(tmp_path / "warm", disable_tqdm=True)
    with serving(warm) as server:
        args = toy_rl_config(tmp_path / "hybrid", disable_tqdm=True, logging_steps=1000, **through(server))
        trainer = DeGRPOTrainer(warm, args=args, train_dataset=DIGIT_SUM.problems(6000))
        trainer.train()
        trainer.save_model()
    model, shares = HybridModel.from_pretrained(str(tmp_path / "hybrid")), {}
    for level in ("easy", "hard"):
        chances = model.think_probability(list(DIGIT_SUM.problems(200, mix=[level], held_out=True)["prompt"]))
        shares[level] = sum(chances) / len(chances)
    print(shares)
    assert shares["easy"] < 0.2 < 0.8 < shares["hard"]


def two_processes(folder, output, port):
    """With one group, the first process holds only <think> answers and the second only <short> ones."""
    allow_weight_sync_from_a_cpu(setattr)
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_port": int(port), "mode_sampling": "stratified"}
    train_on_own_samples(folder, output, ["7"], use_cpu=True, **settings)


def test_two_processes_share_the_server(hybrid_folder, tmp_path):
    with serving(hybrid_folder) as server:
        launch_two("tests.training.vllm_cases", hybrid_folder, tmp_path, server.server_port)
    start, tokenizer = load(hybrid_folder)
    expected = copy.deepcopy(start)
    ascend(expected, stratified_objective(expected, recorded_groups(tmp_path, tokenizer), alpha=OWN_SAMPLES_ALPHA))
    assert_same_update(load(tmp_path)[0], expected, start)


if __name__ == "__main__":
    two_processes(*sys.argv[1:])
