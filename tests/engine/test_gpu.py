"""The engine on real GPUs. `make gpu-check` runs these; they need no network."""

import pytest
import torch

from baton_core.generation import Sampling
from tests.support.checkpoints import RECALL, TOPK, random_prompt
from tests.support.deployments import DEPLOYMENTS, flags_of
from tests.support.drafts import draft_error, record_drafts
from tests.support.mesh import run_baton, serve
from tests.support.oracle import TOLERANCE, oracle
from tests.support.workers import generation, workers
from tools.recall_model.task import draw_case

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "cuda_graph_max_bs": 4, "context_length": 1024}
EAGLE = {"speculative_algorithm": "EAGLE"}


def noisy(length):
    sampling = Sampling(temperature=5, seed=length)
    return generation(random_prompt(length), 20, sampling, prompt_logprobs=1)


@pytest.mark.parametrize(("model", "flags"), [("v32", EAGLE), ("granite", {})])
async def test_graphs_and_overlap_match_transformers(model, flags, request):
    folder = request.getfixturevalue(model)
    requests = [noisy(length) for length in (1, TOPK - 1, TOPK, TOPK + 1, 10 * TOPK)]
    async with workers(folder, **GPU, **flags) as pair:
        for each, reply in zip(requests, await pair.generate_all(requests), strict=True):
            oracle(folder).check(each.prompt, reply)
        assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received > 0


async def test_draft_logits_match_transformers(v32):
    async with workers(v32, **GPU, **EAGLE, disable_cuda_graph=True) as pair:
        chains = record_drafts(pair.decode)
        reply = await pair.generate(noisy(50))
    assert draft_error(oracle(v32), chains, noisy(50), reply) < TOLERANCE


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_trained_model_recalls_in_both_deployments(name, tmp_path):
    """Two GPUs hand over by NCCL, and four also run the model's own collectives."""
    width = 2 if torch.cuda.device_count() >= 4 else 1
    with serve(*flags_of(name, RECALL, tmp_path, width), "--cuda-graph-max-bs", 4) as mesh:
        cases = [draw_case(seed, pairs=70) for seed in range(20)]
        texts = [mesh.complete(case.prompt, 40)["choices"][0]["text"] for case in cases]
        assert sum(case.reasoning in text for case, text in zip(cases, texts, strict=True)) >= 19
        assert mesh.total("kv_bytes_sent") == mesh.total("kv_bytes_received") > 0
        assert 1 + mesh.total("accepted_tokens") / mesh.total("verify_steps") >= 2.5


def test_the_doctor_finds_nothing_wrong():
    result = run_baton("doctor", "--device", "cuda")
    print(result.stdout)
    assert result.returncode == 0
