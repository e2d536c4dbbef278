"""Real models through `baton serve` and the official client."""

import random

import openai
import pytest
from tokenizers import Tokenizer

from baton_core.checkpoint import locate
from tests.support.checkpoints import GRANITE
from tests.support.mesh import serve
from tests.support.oracle import Oracle
from tests.support.waiting import wait_for
from tools.smollm2 import smollm2_folder

pytestmark = pytest.mark.slow


def harbour_log():
    """About 500 tokens, with one fact in the middle."""
    rng = random.Random(0)
    days = [
        f"On day {day} the harbour saw {rng.randint(2, 9)} ships and "
        f"{rng.choice(['fog', 'rain', 'sun', 'wind'])}."
        for day in range(1, 31)
    ]
    days.insert(15, "The lighthouse keeper's cat is called Marmalade.")
    return " ".join(days)


def test_granite_answers_from_a_cache_that_crossed_between_the_workers():
    question = f"{harbour_log()}\n\nWhat is the lighthouse keeper's cat called?"
    with serve(GRANITE) as mesh:
        client = openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused")
        *chunks, last = client.chat.completions.create(
            model=GRANITE,
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=30,
            stream=True,
            stream_options={"include_usage": True},
        )
        assert "Marmalade" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert last.usage.prompt_tokens >= 500
        assert mesh.total("kv_bytes_sent") == mesh.total("kv_bytes_received") > 0
        wait_for(lambda: mesh.total("pages_in_use") == 0)


@pytest.mark.parametrize(
    ("model", "flags"),
    [(None, []), pytest.param(GRANITE, ["--prefill-tp-size", 2], marks=pytest.mark.release)],
    ids=["smollm", "granite-unequal-widths"],
)
def test_float32_logprobs_are_those_of_transformers(model, flags):
    model = model or smollm2_folder()
    tokenizer = Tokenizer.from_file(str(locate(model, weights=False) / "tokenizer.json"))
    tokens = tokenizer.encode(harbour_log()).ids
    with serve(model, "--dtype", "float32", *flags) as mesh:
        cold, cached = mesh.score(tokens[:270]), mesh.score(tokens[:280], echo=False)
        assert cached.cached_tokens >= 256 and mesh.total("kv_bytes_received") > 0
    judge = Oracle(model)
    errors = judge.check(tokens[:270], cold), judge.check(tokens[:280], cached)
    print(f"worst error: {max(errors):.1e}")
