"""The engine on a GPU, for `make gpu-check`. Without one, a CPU takes steps as a GPU would."""

import pytest
import torch

from baton_core.generation import Sampling
from baton_engine.step.graphs import GraphRunner
from tests.support.checkpoints import RECALL, TOPK, random_prompt
from tests.support.deployments import DEPLOYMENTS, flags_of
from tests.support.drafts import draft_error, record_drafts
from tests.support.mesh import run_baton, serve
from tests.support.oracle import TOLERANCE
from tests.support.workers import generation, workers
from tools.recall_model.task import draw_case

ON_GPU = torch.cuda.is_available()
DEVICE = {"device": "cuda" if ON_GPU else "cpu", "cuda_graph_max_bs": 4, "context_length": 1024}
EAGLE = {"speculative_algorithm": "EAGLE"}


def noisy(length):
    sampling = Sampling(temperature=5, seed=length)
    return generation(random_prompt(length), 20, sampling, prompt_logprobs=1)


@pytest.mark.parametrize(("model", "flags"), [("v32", EAGLE), ("granite", {})])
async def test_graphs_and_overlap_match_transformers(model, flags, with_oracle, monkeypatch):
    folder, oracle = with_oracle(model)
    replayed, forward = [], GraphRunner.forward
    monkeypatch.setattr(
        GraphRunner, "forward", lambda step, parts: replayed.extend(parts) or forward(step, parts)
    )
    requests = [noisy(length) for length in (1, TOPK - 1, TOPK, TOPK + 1, 10 * TOPK)]
    async with workers(folder, as_on_gpu=not ON_GPU, **DEVICE, **flags) as pair:
        for each, reply in zip(requests, await pair.generate_all(requests), strict=True):
            oracle.check(each.prompt, reply)
        assert pair.prefill.status.kv_bytes_sent == pair.decode.status.kv_bytes_received > 0
    assert any(segment.is_carried for segment in replayed)


async def test_draft_logits_match_transformers(with_oracle):
    folder, oracle = with_oracle("v32")
    eager = {"disable_cuda_graph": True, "disable_overlap_schedule": True}
    async with workers(folder, **DEVICE, **EAGLE, **eager) as pair:
        chains = record_drafts(pair.decode)
        reply = await pair.generate(noisy(50))
    assert draft_error(oracle, chains, noisy(50), reply) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", DEPLOYMENTS)
@pytest.mark.release
def test_the_trained_model_is_served_and_verified(name, tmp_path, capsys):
    """Two GPUs hand over by NCCL, and four also run the model's own collectives."""
    width = 2 if torch.cuda.device_count() >= 4 else 1
    with serve(*flags_of(name, RECALL, tmp_path, width), "--cuda-graph-max-bs", 4) as mesh:
        assert {worker["device"] for worker in mesh.workers()} == {DEVICE["device"]}
        assert ("captured graphs up to batch 4; overlap is on" in mesh.command.log) == ON_GPU
        cases = [draw_case(seed, pairs=70) for seed in range(20)]
        texts = [mesh.complete(case.prompt, 40)["choices"][0]["text"] for case in cases]
        assert sum(case.reasoning in text for case, text in zip(cases, texts, strict=True)) >= 19
        assert mesh.total("kv_bytes_sent") == mesh.total("kv_bytes_received") > 0
        assert 1 + mesh.total("accepted_tokens") / mesh.total("verify_steps") >= 2.5

        verify = run_baton("verify", "--url", mesh.url, "--max-length=400", "--seed=1", timeout=300)
        with capsys.disabled():
            print(f"\n{verify.stdout}")
        assert verify.returncode == 0, verify.stderr
        for check in "hand-off", "speculation", "draft cache":
            assert f"ok    {check}" in verify.stdout


@pytest.mark.gpu
def test_the_doctor_finds_nothing_wrong():
    """With little memory, since other tests share the GPU."""
    result = run_baton("doctor", "--device=cuda", "--mem-fraction-static=0.1", timeout=420)
    print(result.stdout)
    assert result.returncode == 0
