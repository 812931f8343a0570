"""Two real CPU processes under DDP, ZeRO-2 and ZeRO-3 against one process."""

import copy
import json

import pytest

from tests.processes import launch_two
from tests.training import cpu_cluster
from tests.training.support import ascend, assert_same_update, flat, load, paper_objective, stratified_objective

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`")


def first_log(folder):
    return json.loads((folder / "trainer_state.json").read_text())["log_history"][0]


@pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3"])
def test_two_processes_train_as_one(hybrid_folder, tmp_path, backend):
    """One test for all cases, so that the processes start once whichever worker runs it."""
    two, one = tmp_path / "two", tmp_path / "one"
    launch_two("tests.training.cpu_cluster", backend, hybrid_folder, two)
    start, tokenizer = load(hybrid_folder)

    for case in cpu_cluster.RL_CASES:
        alone = cpu_cluster.train_rl(case, hybrid_folder, one / case, 1)
        assert_same_update(load(two / case)[0], alone.model, start)
        for name in (
            "reward",
            "think_share",
            "think_probability",
            "think/length",
            "short/accuracy",
            "generated_tokens",
        ):
            assert first_log(two / case)[name] == pytest.approx(first_log(one / case)[name], abs=1e-5), (case, name)

    for case, objective in (("policy", paper_objective), ("stratified", stratified_objective)):
        expected = copy.deepcopy(start)
        groups = cpu_cluster.recorded_groups(two / case, tokenizer)
        ascend(expected, objective(expected, groups, alpha=cpu_cluster.OWN_SAMPLES_ALPHA))
        assert_same_update(load(two / case)[0], expected, start)

    for case in ["sft"] if backend == "zero3" else ["sft", "sft lora"]:
        cpu_cluster.train_sft(hybrid_folder, one / case, 1, lora=case != "sft")
        assert flat(load(two / case)[0]).tolist() == pytest.approx(flat(load(one / case)[0]).tolist(), abs=1e-5)

    assert_same_update(load(two / "resumed")[0], load(two / "unbroken")[0], start, tolerance=1e-5)
