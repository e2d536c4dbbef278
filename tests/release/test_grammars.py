"""Grammars on DeepSeek's vocabulary, at a length and in combinations that CI has no time for."""

from contextlib import closing

import pytest

from baton_decode.grammars.compiler import Compiler
from tests.gateway import schema_fuzz
from tests.gateway.constraining import PLACES, allows, deepseek_vocabulary, written
from tests.gateway.generated_schemas import CASES
from tests.gateway.test_generated_schemas import check
from tests.gateway.test_schemas import holding, text_of


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("place", "flags_dsml"), [*((place, False) for place in PLACES), ("deepseekv32", True)]
)
def test_generated_schemas_in_every_place(public_data, place, flags_dsml, strict):
    for case in CASES:
        check(deepseek_vocabulary(public_data, flags_dsml), case, place, strict)


@pytest.mark.parametrize("place", ["response_format", "deepseekv32"])
async def test_the_longest_bounded_string_can_be_written_and_resumed(public_data, place):
    vocabulary = deepseek_vocabulary(public_data, False)
    plan = vocabulary.plan_with(holding({"type": "string", "maxLength": 100_000}), place)
    grammar = plan.choices[0].grammar
    tokens, too_many = (
        vocabulary.encode(written(place, {"v": text_of(length), "n": 1}))
        for length in (100_000, 100_001)
    )
    model = vocabulary.model
    with closing(
        Compiler(public_data / "deepseek-v4", model.vocab_size, model.eos_tokens)
    ) as compiler:

        async def goes_on(tokens, start):
            with closing(await compiler.matcher(grammar)) as matcher:
                step = await matcher.resume(tuple(tokens[:start]))
                for token in tokens[start:]:
                    if not allows(step.masks[0], token):
                        return False
                    step = await matcher.advance([token], [])
                return step.is_finished

        assert await goes_on(tokens, 0)
        assert await goes_on(tokens, -100)
        assert not await goes_on(too_many, -100)


async def test_more_fuzzed_schemas_crash_nothing():
    with schema_fuzz.start_compiler() as compiler:
        outcomes = {await schema_fuzz.check(seed, compiler) for seed in range(1500)}
    assert outcomes == {"enforced", "loosened", "refused"}
