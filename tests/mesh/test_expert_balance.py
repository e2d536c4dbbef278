"""Recording the experts' tokens on real ranks through a gateway, and restarting from the record."""

import asyncio
import shutil
from functools import partial

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.gateway import harness
from tests.gateway.harness import MODEL, ScriptedWorker
from tests.mesh.local import loaded
from tests.support.checkpoints import RECALL, random_prompt
from tests.support.waiting import eventually
from tests.support.workers import generation, running, workers

COUNTING = {"expert_distribution_recorder_mode": "stat", "served_model_name": MODEL}
START, STOP, DUMP = (f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))

gateway = partial(harness.gateway, model_path=str(RECALL))  # whose tokenizer loads quickly


@pytest.fixture(scope="module")
def skewed_v32(v32, tmp_path_factory):
    """Its routers favour four experts, which are neighbours and so share a rank."""
    folder = shutil.copytree(v32, tmp_path_factory.mktemp("skewed_v32") / "model")
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in tensors.items():
            if name.endswith("e_score_correction_bias"):
                tensor[4:8] += torch.tensor([0.8, 0.6, 0.4, 0.3])
        save_file(tensors, file, {"format": "pt"})
    return folder


async def series(http, name):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return [sample for family in families for sample in family.samples if sample.name == name]


async def test_restarting_from_a_record_balances_the_ranks_and_changes_no_answer(
    skewed_v32, tmp_path
):
    requests = [generation(random_prompt(60, seed), max_tokens=16) for seed in range(12)]
    layout = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True, "prefill_tp_size": 2}

    async def serve(**flags):
        async with (
            workers(skewed_v32, **COUNTING, **layout, **flags) as pair,
            gateway(*pair.workers) as http,
        ):
            (await http.post(START)).raise_for_status()
            replies = await pair.generate_all(requests)
            (await http.post(STOP)).raise_for_status()
            dump = (await http.post(DUMP)).raise_for_status()
            samples = await series(http, "baton_worker_expert_imbalance")
        answers = [(reply.tokens, reply.logprobs) for reply in replies]
        return answers, dump, {sample.labels["role"]: sample.value for sample in samples}

    answers, dump, before = await serve()
    (file := tmp_path / "counts.json").write_bytes(dump.content)
    balanced_answers, balanced_dump, after = await serve(
        init_expert_location=str(file), ep_num_redundant_experts=4
    )
    print(f"The busiest rank over the mean was {before}, and is {after}.")
    assert before["prefill"] > 1.5 and before["decode"] > 2
    assert 1 <= after["prefill"] <= 1.1 and 1 <= after["decode"] <= 1.1
    assert balanced_answers == answers
    assert balanced_dump.json()["logical_count"] == dump.json()["logical_count"]


def routed_by_transformers(model, tokens):
    """[layers, experts]"""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    layers = reference.model.layers
    counts = torch.zeros(len(layers), reference.config.n_routed_experts, dtype=torch.int64)
    for row, layer in zip(counts, layers, strict=True):
        if hasattr(layer.mlp, "experts"):

            def count(_, inputs, row=row):
                row += inputs[1].flatten().bincount(minlength=len(row))

            layer.mlp.experts.register_forward_pre_hook(count)
    with torch.no_grad():
        reference(torch.tensor([tokens]))
    return counts.tolist()


@pytest.mark.parametrize("as_on_gpu", [False, True], ids=["plain", "padded and overlapped"])
async def test_a_record_holds_the_models_own_routing_from_start_to_stop(v32, as_on_gpu, tmp_path):
    prompt = random_prompt(20)
    flags = COUNTING | {"tp_size": 2, "ep_num_redundant_experts": 2, "prefill_workers": 0}
    async with (
        workers(v32, as_on_gpu=as_on_gpu, **flags) as pair,
        gateway(pair.decode, expert_distribution_recorder_dir=tmp_path / "dumps") as first,
        gateway(pair.decode) as second,
    ):
        assert "No tokens were recorded" in (await first.get(DUMP)).json()["warnings"][0]
        await pair.generate_all([generation(random_prompt(9, seed)) for seed in range(3)])
        await first.get(START)
        # Asking for the prompt's log-probabilities takes every token through the last layer too.
        reply = await pair.generate(generation(prompt, max_tokens=6, prompt_logprobs=0))
        await second.get(STOP)
        await pair.generate(generation(random_prompt(11)))
        await second.get(STOP)
        dump, again = await asyncio.gather(first.get(DUMP), second.get(DUMP))
    expected = routed_by_transformers(v32, prompt + reply.tokens[:-1])
    assert dump.json() == {
        "format": "baton-expert-counts",
        "version": 1,
        "model": MODEL,
        "workers": [pair.decode.status.id],
        "warnings": [],
        "logical_count": expected,
        "logical_count_by_role": {"decode": expected},
    }
    [saved] = (tmp_path / "dumps").iterdir()
    assert saved.read_bytes() == dump.content == again.content


async def test_the_metrics_follow_the_ranks_without_a_call_to_the_record(v32, monkeypatch):
    monkeypatch.setattr("baton_engine.balance.recorder._IDLE_READ_SECONDS", 0)
    monkeypatch.setattr("baton_engine.worker.engine._IDLE_STEP_SECONDS", 0.05)
    prompt = random_prompt(20)
    async with (
        workers(v32, tp_size=2, prefill_workers=0, **COUNTING) as pair,
        gateway(pair.decode) as http,
    ):
        assert await series(http, "baton_worker_expert_imbalance") == []
        await pair.generate(generation(prompt, max_tokens=1, prompt_logprobs=0))
        await eventually(lambda: pair.decode.status.expert_imbalance)
        tokens = await series(http, "baton_worker_expert_tokens_total")
        [imbalance] = await series(http, "baton_worker_expert_imbalance")
    halves = [(sum(row[:8]), sum(row[8:])) for row in routed_by_transformers(v32, prompt)]
    assert {sample.labels["rank"]: sample.value for sample in tokens} == {
        str(rank): sum(layer[rank] for layer in halves) for rank in range(2)
    }
    assert imbalance.value == pytest.approx(sum(map(max, halves)) / (sum(map(sum, halves)) / 2))


async def test_workers_that_do_not_count_are_named_and_the_rest_are_saved(tmp_path):
    older = await ScriptedWorker("decode-of-an-older-release").start()
    (not_a_folder := tmp_path / "file").touch()
    flags = {"expert_distribution_recorder_dir": not_a_folder}
    drafting = loaded("decode", enable_eplb=True, speculative_algorithm="EAGLE")
    async with running(drafting, loaded("prefill")) as (counts, other):
        async with gateway(other, older) as http:
            refusal = await http.post(START)
            assert refusal.status_code == 400
            assert "without --expert-distribution-recorder-mode stat" in refusal.text
            await older.stop()
            assert (await http.post(DUMP)).status_code == 503
        async with gateway(counts, other, **flags) as http:
            await http.post("/v1/completions", json={"prompt": [5, 6, 7], "max_tokens": 2})
            dump = (await http.post(DUMP)).json()
    assert dump["workers"] == [counts.status.id]
    assert [any(row) for row in dump["logical_count"]] == [False, True, True]  # the last drafts
    left_out, not_saved = dump["warnings"]
    assert left_out.startswith(other.status.id) and "could not save" in not_saved
