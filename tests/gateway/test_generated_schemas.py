"""pydantic's and zod's schemas on DeepSeek's vocabulary. tests/release tries every combination."""

import pytest

from baton_core.errors import RequestError
from baton_gateway.output.parser import Syntax
from baton_gateway.request import Tool
from tests.gateway import fuzz
from tests.gateway.constraining import PLACES, deepseek_vocabulary, tagged_vocabulary, written
from tests.gateway.generated_schemas import CASES
from tests.gateway.samples import CALL_FORMATS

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
        text = written(place, {"v": value})
        if place != "glm47" or _is_read_back(text, case["schema"], value):
            assert not vocabulary.accepts(plan, text), (place, value)


def _is_read_back(text, schema, value):
    """GLM writes 1 and "1" alike, and the parser takes the one that the schema allows."""
    syntax = Syntax(CALL_FORMATS["glm47"], [Tool({"name": "f", "parameters": schema})])
    return fuzz.parse(syntax, [text])[2] == [("f", {"v": value})]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_valid_values_are_admitted_and_invalid_ones_blocked(public_data, case):
    vocabulary = deepseek_vocabulary(public_data, False)
    number = CASES.index(case)
    check(vocabulary, case, "deepseekv32", strict=True)
    check(vocabulary, case, "response_format", strict=True)
    check(vocabulary, case, PLACES[number % len(PLACES)], strict=False)
    check(tagged_vocabulary(public_data), case, "glm47", strict=True)
