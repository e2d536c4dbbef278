"""What hashing every weight adds to a worker's start-up, with the files in the page cache.

Run it with `python -m`, and any models. Each start is a new process, timed from before its imports.
"""

import subprocess
import sys
import time
from statistics import median

from tools.bench.workloads import model_path, report

ROUNDS = 5
_START = """
import os, sys, time
from baton_core.settings import Settings
from baton_engine import worker
from baton_engine.weights.digest import Hashes

of, seconds = Hashes.of, []

def timed(hashes, name):
    began = time.thread_time()
    result = of(hashes, name) if sys.argv[2] == "with" else ""
    seconds.append(time.thread_time() - began)
    return result

Hashes.of = timed
worker._load(*worker.preflight(Settings.load(model_path=sys.argv[1]), "decode"), None)
print(sum(seconds) / time.process_time(), flush=True)
os._exit(0)
"""


def start(model: str, hashing: str) -> tuple[float, float]:
    """The seconds that it took, and the share of its CPU time that went to hashing."""
    began = time.perf_counter()
    share = subprocess.check_output([sys.executable, "-c", _START, model, hashing])
    return time.perf_counter() - began, float(share)


def measure(model: str) -> None:
    start(model, "with")  # fills the page cache
    ratios = []
    shares = []
    for _ in range(ROUNDS):
        seconds, share = start(model, "with")
        ratios.append(seconds / start(model, "without")[0])
        shares.append(share)
    report("start-up with the digest, against without", f"{median(ratios):.2f} times")
    report("the digest's share of start-up's CPU time", f"{median(shares):.1%}")


if __name__ == "__main__":
    for name in sys.argv[1:] or [model_path("granite")]:
        print(name)
        measure(name)
