"""The process that runs SymPy. It reads `[answer, gold]` lines and writes one verdict line for each."""

import json
import os
import resource
import signal
import sys
import threading
import time
import warnings

from .limits import MEMORY_BYTES


def serve(parent: int, cpu_seconds: float) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    if sys.platform == "linux":  # macOS does not enforce it.
        inherited = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_AS, (min([MEMORY_BYTES, *inherited]),) * 2)
    # The kernel ends the process when the timer runs out, even inside a C call that no Python handler could stop.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr  # A library's stray print must not pass for a verdict.

    from .algebra import Algebra
    from .matching import matches

    algebra = Algebra()
    matches(r"\frac{\sqrt{8}x}{2}", r"x\sqrt{2}", algebra)  # Lazy imports are not charged to the first answer.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        answer, gold = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = "right" if matches(answer, gold, algebra) else "wrong"
        except MemoryError:
            os._exit(1)
        except Exception:  # SymPy raises errors of every kind on nonsense.
            verdict = "wrong"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, file=replies, flush=True)


def _exit_with(parent: int) -> None:
    """The end of the input would tell an idle worker, but not a busy one."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
