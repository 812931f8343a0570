"""CPU time, which other load on the machine does not change."""

import time

import psutil


def cpu_seconds():
    """Of this process and its workers, living or ended."""
    this = psutil.Process()
    workers = sum(sum(child.cpu_times()[:2]) for child in this.children())
    return time.process_time() + sum(this.cpu_times()[2:4]) + workers


def timed(function, *arguments):
    """The CPU seconds that the call took, and its result."""
    start = cpu_seconds()
    result = function(*arguments)
    return cpu_seconds() - start, result
