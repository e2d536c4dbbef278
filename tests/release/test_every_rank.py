"""The full-size rehearsal on every rank, which also shows that their collectives agree."""

import pytest

from tests.engine.test_full_size import check_costs
from tools.rehearse import WORKERS, costs_of


@pytest.mark.parametrize("name", WORKERS)
def test_the_ranks_agree_and_the_costs_are_known(name):
    check_costs(name, costs_of(WORKERS[name]))
