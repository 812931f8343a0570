"""Run a function in a fresh process, for its own peak memory."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor


def _measured(function, arguments):
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def with_peak_memory(function, *arguments):
    """The function's result, and the process's peak resident memory in MiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measured, function, arguments).result()
