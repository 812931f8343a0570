"""Start real processes from tests, and end them whatever happens."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def started(command, **options):
    process = subprocess.Popen(list(map(str, command)), cwd=ROOT, text=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def run_python(*arguments, timeout=400, status=0, **options):
    """Returns all that it printed."""
    with started([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        output = process.communicate(timeout=timeout)[0]
    assert process.returncode == status, output[-6000:]
    return output


def launch_two(module, *arguments, **options):
    """Two CPU processes. Accelerate starts two only under `--multi_gpu`; its `MULTI_CPU` needs MPI."""
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, *address]
    return run_python(*launcher, "-m", module, *arguments, **options)
