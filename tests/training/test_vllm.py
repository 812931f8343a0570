"""vLLM's two modes and `thinkless launch`, against the stand-in in `tests/standin`."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.processes import ROOT, free_port, run_python, started
from tests.training.support import problems
from thinkless_trl import ThinklessError, launch

WITH_STANDIN = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests" / "standin"), str(ROOT)])}


@pytest.mark.parametrize("marker", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_trls_client_against_the_standin(marker):
    output = run_python("-m", "pytest", "tests/training/vllm_cases.py", "-m", marker, env=WITH_STANDIN, timeout=900)
    assert " passed" in output


@pytest.fixture
def command(hybrid_folder, tmp_path, monkeypatch):
    """The arguments of a short LoRA run, with a `vllm` on the PATH that notes its process id and flags."""
    shim = tmp_path / "vllm"
    shim.write_text(f'#!/bin/sh\necho $$ "$@" > {tmp_path}/served\nexec {sys.executable} -m vllm.server "$@"\n')
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", WITH_STANDIN["PYTHONPATH"])
    problems().to_json(tmp_path / "problems.jsonl")
    (tmp_path / "cpu.yaml").write_text("{compute_environment: LOCAL_MACHINE, distributed_type: 'NO'}")
    flags = f"""--config rl/fast.yaml --accelerate_config {tmp_path}/cpu.yaml --server_gpus 0 --train_gpus 1
        --server_flags=--enable-lora --use_peft --model_name_or_path {hybrid_folder} --output_dir {tmp_path}/run
        --dataset_name {tmp_path}/problems.jsonl --generation_batch_size 16 --update_batch_size 8 --max_steps 2
        --vllm_server_port {free_port()}"""
    return ["-m", "thinkless_trl.launch", *flags.split()]


def server_is_gone(tmp_path):
    pid = int((tmp_path / "served").read_text().split()[0])
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_launch_serves_on_loopback_trains_and_stops(command, tmp_path):
    run_python(*command)
    assert (tmp_path / "run" / "model.safetensors").exists()
    assert "--host 127.0.0.1" in (tmp_path / "served").read_text()
    assert server_is_gone(tmp_path)


def test_launch_stops_the_server_when_training_fails(command, tmp_path):
    assert "alpha" in run_python(*command, "--alpha", "-1", status=1)
    assert server_is_gone(tmp_path)


def test_launch_stops_the_server_on_ctrl_c(command, tmp_path):
    as_in_a_terminal = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with started([sys.executable, *command], stdout=subprocess.PIPE, **as_in_a_terminal) as process:
        assert "Waiting" in process.stdout.readline()
        while not (tmp_path / "served").exists():
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert server_is_gone(tmp_path)


def test_launch_refuses_shared_gpus(command):
    with pytest.raises(ThinklessError, match="GPU 0 is in both"):
        launch.main([*command[2:], "--train_gpus", "0,1"])
