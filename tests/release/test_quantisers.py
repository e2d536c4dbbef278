"""Each quantised format against its own library, and then under every layout."""

import os
import sys

import pytest

from baton_core.generation import Sampling
from tests.release.environments import run
from tests.support.checkpoints import TOPK, random_prompt
from tests.support.drafts import draft_error, record_drafts
from tests.support.oracle import TOLERANCE, oracle
from tests.support.quantised import RECIPES, write_quantised
from tests.support.workers import generation, workers

LIBRARIES = ["auto-round==0.16.1", "compressed-tensors==0.21.0", "nvidia-modelopt==0.49.0"]
# What they import beyond Baton's own environment, whose torch they must not replace.
IMPORTS = [
    "accelerate", "datasets", "dill", "loguru", "multiprocess",
    "nvidia-ml-py", "omegaconf>=2.4", "pandas", "pulp<4", "py-cpuinfo", "pytz", "scipy",
]  # fmt: skip
LAYOUTS = [
    {"prefill_workers": 0},
    {"prefill_workers": 0, "tp_size": 4},
    {"prefill_tp_size": 2, "enable_nsa_prefill_context_parallel": True},
    {"prefill_workers": 0, "tp_size": 2, "enable_dp_attention": True, "dp_size": 2},
]


def test_our_packers_agree_with_the_libraries(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    run(*install, "--target", tmp_path, *LIBRARIES, *IMPORTS)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path)]))
    environment = os.environ | {"PYTHONPATH": path}
    printed = run(sys.executable, "-m", "tests.release.quantisers", env=environment)
    assert all(f"agrees: {name}\n" in printed for name in RECIPES)


@pytest.mark.parametrize("name", RECIPES)
async def test_v32_with_mtp_gives_the_same_bits_in_every_layout(name, v32, tmp_path):
    folder, twin = write_quantised(v32, tmp_path, RECIPES[name])
    sampling = Sampling(seed=0, temperature=5)
    request = generation(random_prompt(2 * TOPK), 8, sampling, prompt_logprobs=2)
    scores = []
    for layout in [*LAYOUTS, {"prefill_workers": 0, "tp_size": 4, "collectives": "fast"}]:
        async with workers(folder, speculative_algorithm="EAGLE", **layout) as pair:
            chains = record_drafts(pair.decode)
            reply = await pair.generate(request)
        error = oracle(twin).check(request.prompt, reply)
        print(f"{name} {layout}: {error:.1e}")
        assert draft_error(oracle(twin), chains, request, reply) < TOLERANCE
        scores.append((reply.prompt_logprobs, reply.logprobs))
    assert all(each == scores[0] for each in scores[: len(LAYOUTS)])
