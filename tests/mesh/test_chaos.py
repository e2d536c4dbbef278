import pytest

from baton_core.settings import flag
from tests.mesh.chaos import DISK_BYTES, DISK_FAULTS, Chaos, draw_token_job, run, run_with_tiers
from tests.support.random_models import RANDOM_MODELS

pytestmark = pytest.mark.slow

FAULTS = [
    *(Chaos.kill_decode_rank, Chaos.kill_prefill_mid_transfer, Chaos.freeze_decode),
    *(Chaos.restart_nats, Chaos.drain_decode),
]


def check(tally):
    print(tally)
    assert tally["equal"] >= 100
    assert tally["failovers"] and tally["handed_off_tokens"] and tally["accepted_tokens"]


async def test_no_single_fault_changes_a_reply_or_leaks_a_page():
    check(await run(120, FAULTS, seed=0))


@pytest.mark.release
async def test_nor_does_one_with_both_tiers_or_one_of_the_disk():
    tally = await run_with_tiers(360, FAULTS + DISK_FAULTS, seed=0)
    check(tally)
    assert tally["host_tokens"] and tally["disk_tokens"]
    assert tally["disk errors"] and tally["kills during a write"]
    assert tally["most bytes on disk"] > 0.8 * DISK_BYTES


@pytest.mark.release
@pytest.mark.parametrize("family", RANDOM_MODELS)
async def test_nor_does_one_in_another_family(family, random_model):
    written = random_model(family, 1)
    settings = written.speculation | written.model.flags
    flags = [f"{flag(name)}={value}" for name, value in settings.items()]
    check(await run(120, FAULTS, 0, written.folder, flags, draw_token_job))
