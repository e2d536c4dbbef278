"""The short form of `python -m tests.abuse`. It judges no time, which a busy machine stretches."""

import random
from dataclasses import replace
from itertools import chain

import pytest

from tests.abuse.loads import known_loads, random_load
from tests.abuse.mesh import watched
from tests.support.checkpoints import RECALL


@pytest.mark.slow
async def test_no_request_fails_a_bystander_restarts_a_service_or_keeps_memory():
    async with watched(RECALL, context_length=4096) as mesh:
        drawn = (random_load(random.Random(seed), mesh) for seed in range(10))
        statuses = set()
        for load in chain(known_loads(mesh), (replace(load, patience=1) for load in drawn)):
            trial = await mesh.try_load(load)
            assert not trial.faults(clock=None), trial
            statuses |= {outcome.status for outcome in trial.outcomes}
    assert {200, 431} <= statuses
