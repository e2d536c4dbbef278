"""The full-size rehearsal on every rank, which also shows that their collectives agree."""

import pytest

from tests.engine.test_full_size import EXPECTED, check_costs
from tools.rehearse import WORKERS, costs_of

# Over two nodes, the busiest rank moves more than the first.
BUSIEST = EXPECTED | {"dp16": EXPECTED["dp16"] | {"prefill 16 × 2,048": (0.60, 6230, 10, 297)}}


@pytest.mark.parametrize("name", WORKERS)
def test_the_ranks_agree_and_the_costs_are_known(name):
    check_costs(name, costs_of(WORKERS[name]), BUSIEST)
