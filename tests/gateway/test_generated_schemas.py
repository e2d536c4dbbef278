"""pydantic's and zod's schemas on DeepSeek's vocabulary. tests/release tries every combination."""

import pytest

from baton_core.errors import RequestError
from tests.gateway.constraining import PLACES, deepseek_vocabulary, written
from tests.gateway.generated_schemas import CASES

# When strict, with the keyword to blame. docs/structured-output.md lists them too.
REFUSED = {"pydantic-set": "uniqueItems", "zod4-duration": "pattern"}


def check(vocabulary, case, place, strict):
    if strict and case["name"] in REFUSED:
        with pytest.raises(RequestError, match=f"'v' has the keyword '{REFUSED[case['name']]}'"):
            vocabulary.plan_with(case["schema"], place)
        return
    plan = vocabulary.plan_with(case["schema"], place, strict)
    vocabulary.compile(plan)
    for value in case["valid"]:
        assert vocabulary.accepts(plan, written(place, {"v": value})), (place, strict, value)
    for value in case["invalid"] if strict else ():
        assert not vocabulary.accepts(plan, written(place, {"v": value})), (place, value)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_valid_values_are_admitted_and_invalid_ones_blocked(public_data, case):
    vocabulary = deepseek_vocabulary(public_data, False)
    number = CASES.index(case)
    check(vocabulary, case, "deepseekv32", strict=True)
    check(vocabulary, case, "response_format", strict=True)
    check(vocabulary, case, PLACES[number % len(PLACES)], strict=False)
