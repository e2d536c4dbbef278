"""Sends costly requests to `baton serve` beside a bystander, and reports what each one did.

The known ones go first. Then, for `--seconds`, come requests with fields drawn at their limits.
"""

import argparse
import asyncio
import random
import sys
import time
from itertools import count, takewhile

from tests.abuse.loads import known_loads, random_load
from tests.abuse.mesh import watched
from tests.support.checkpoints import RECALL

parser = argparse.ArgumentParser("python -m tests.abuse", description=__doc__)
parser.add_argument("--model", default=RECALL)
parser.add_argument("--context-length", type=int, help="by default the model's, up to 32768")
parser.add_argument("--only", default="", help="the known requests with this in their name")
parser.add_argument("--seconds", type=float, default=0)
parser.add_argument("--seed", type=int, default=0, help="of the first drawn request")
parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu if it is busy")


def loads(options, mesh):
    yield from (load for load in known_loads(mesh) if options.only in load.name)
    deadline = time.monotonic() + options.seconds
    for seed in takewhile(lambda _: time.monotonic() < deadline, count(options.seed)):
        load = random_load(random.Random(seed), mesh)
        load.name = f"Seed {seed}, {load.name}"
        yield load


async def main(options):
    harmful = []
    async with watched(options.model, options.context_length) as mesh:
        for load in loads(options, mesh):
            trial = await mesh.try_load(load)
            faults = trial.faults(options.clock, times_refusals=load.is_known)
            print(trial, *(f"    FAULT: {fault}" for fault in faults), sep="\n", flush=True)
            harmful.append(bool(faults))
    print(f"{sum(harmful)} of {len(harmful)} loads did harm.")
    return any(harmful)


sys.exit(asyncio.run(main(parser.parse_args())))
