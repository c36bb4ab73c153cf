"""Measuring in a new process, whose memory and imports no earlier work has touched."""

import subprocess
import sys


def in_fresh_process(program: str, *arguments: object) -> float:
    """The number that a program prints."""
    return float(
        subprocess.run([sys.executable, "-c", program, *map(str, arguments)], stdout=subprocess.PIPE, check=True).stdout
    )


PRIVATE_BYTES = """
def private_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))
"""
"""For `in_fresh_process`, on Linux. Mapped files do not count: the system shares them, and can drop them."""

_PEAK = f"""{PRIVATE_BYTES}
import concurrent.futures, sys, rlhub
peak, work = 0, concurrent.futures.ThreadPoolExecutor().submit(exec, sys.argv.pop(), globals())
while not concurrent.futures.wait([work], 0.005).done:
    peak = max(peak, private_bytes())
work.result()
print(peak / 1e6)
"""


def peak_megabytes(program: str, *arguments: object) -> float:
    """The most private memory of a new process that runs a program, which has `sys` and `rlhub`."""
    return in_fresh_process(_PEAK, *arguments, program)
