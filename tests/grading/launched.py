"""Run by `accelerate launch`, with no main guard on purpose. Its argument is an answer that times out."""

import sys

import psutil
from accelerate import PartialState

from thinkless_trl.grading import grade_many, timeout_count

assert PartialState(cpu=True).num_processes == 2
responses = [rf"\boxed{{{answer}}}" for answer in ("x+x", sys.argv[1], "3x-x")]
assert grade_many(responses, ["2x"] * 3) == [True, False, True]
assert timeout_count() == 1
(worker,) = psutil.Process().children()
print(f"worker {worker.pid}.")
