"""Every generated schema in every place, strict or not, on both forms of DeepSeek's vocabulary."""

import pytest

from tests.gateway.constraining import PLACES, deepseek_vocabulary
from tests.gateway.generated_schemas import CASES
from tests.gateway.test_generated_schemas import check


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("place", "flags_dsml"), [*((place, False) for place in PLACES), ("deepseekv32", True)]
)
def test_valid_values_are_admitted_and_invalid_ones_blocked(public_data, place, flags_dsml, strict):
    for case in CASES:
        check(deepseek_vocabulary(public_data, flags_dsml), case, place, strict)
