"""Each family through HTTP in float32, against transformers, in every kind of layout."""

from dataclasses import astuple
from itertools import product

import httpx
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.layouts import LAYOUTS
from tests.support.mesh import Gateway
from tests.support.random_models import RANDOM_MODELS
from tests.support.served import served


def case(family, shape, layout):
    is_daily = (shape, layout) == (1, "unequal")
    return pytest.param(family, shape, layout, marks=() if is_daily else pytest.mark.release)


@pytest.mark.parametrize(
    ("family", "shape", "layout"), [case(*each) for each in product(RANDOM_MODELS, (0, 1), LAYOUTS)]
)
def test_logprobs_are_those_of_transformers(family, shape, layout, random_model):
    written = random_model(family, shape)
    flags = {"chunked_prefill_size": 26} | LAYOUTS[layout].flags | written.model.flags
    with served(written.folder, **flags) as mesh:
        gateway = Gateway(httpx.URL(mesh.url).port)
        routes = [True, False] if mesh.pair.prefill else [False]
        with gateway.http:
            errors = [
                check_prompt(gateway, mesh.pair.decode, written.judge, length, is_handed_off)
                for length, is_handed_off in product(written.model.lengths, routes)
            ]
        assert [astuple(each.engine.layout) for each in mesh.pair.workers] == LAYOUTS[layout].grids
    print(f"worst error: {max(errors):.1e}")


def check_prompt(gateway, decode, judge, length, is_handed_off):
    """Cold, and then with more tokens after its cached pages. Returns the worst error."""
    page_size = decode.engine.settings.page_size
    prompt = random_prompt(length, seed=is_handed_off)
    longer = prompt + random_prompt(page_size + 3)
    options = {"baton": {"handoff": is_handed_off}, "headers": {"x-session-id": "one replica"}}
    received = [decode.status.kv_bytes_received]
    cold = gateway.score(prompt, **options)
    received.append(decode.status.kv_bytes_received)
    cached = gateway.score(longer, echo=False, **options)
    received.append(decode.status.kv_bytes_received)

    assert cold.cached_tokens == 0
    assert cached.cached_tokens >= (length - 1) // page_size * page_size
    assert (received[1] > received[0]) == (is_handed_off and length > 1)
    assert (received[2] > received[1]) == is_handed_off
    return max(judge.check(prompt, cold), judge.check(longer, cached))
