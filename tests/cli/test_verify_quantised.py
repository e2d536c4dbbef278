"""`baton verify` on quantised servers, and when it expects equal bits."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton_cli.client.reply import Position
from baton_cli.verify.deployment import Worker
from baton_cli.verify.divergence import divergence
from baton_cli.verify.findings import Unchecked
from baton_cli.verify.passages import PASSAGES
from tests.cli.test_verify import blamed, statuses, verify
from tests.support.checkpoints import RECALL
from tests.support.served import served
from tests.support.workers import workers

ONE_WORKER = {"prefill_workers": 0, "max_total_tokens": 1024}
LENGTH = 48


def compared(mesh, reference, *flags, only=()):
    flags = "--json", "--reference", reference, "--max-length", LENGTH, *flags
    return verify(mesh, *flags, only=only)


def finding(ran, check):
    return next(each for each in ran.json["findings"] if each["check"] == check)


def with_noise(folder, size):
    """The trained model, with each matrix moved by `size` times its own spread."""
    shutil.copytree(RECALL, folder)
    torch.manual_seed(0)
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        for name, weight in tensors.items():
            if "proj" in name:
                weight += size * weight.std() * torch.randn_like(weight)
        save_file(tensors, path, {"format": "pt"})
    return folder


@torch.no_grad()
def logprobs_of_the_passages(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = torch.tensor([tokenizer(passage).input_ids[:LENGTH] for passage in PASSAGES])
    return model(prompts).logits[:, :-1].flatten(0, 1).log_softmax(-1)


def test_the_estimate_is_a_close_lower_bound_of_the_exact_kl(tmp_path):
    noisy = with_noise(tmp_path / "noisy", 0.05)
    with served(noisy, **ONE_WORKER) as mesh:
        ran = compared(mesh, RECALL)
    p = logprobs_of_the_passages(RECALL)
    q = logprobs_of_the_passages(noisy)
    exact = float((p.exp() * (p - q)).sum(1).mean())
    figures = finding(ran, "reference KL")["figures"]
    assert 0.8 * exact < figures["mean_kl"] <= exact
    assert figures["positions"] == len(p)
    assert figures["same_top_token"] == int((p.argmax(1) == q.argmax(1)).sum()) / len(p) < 1
    assert list(blamed(ran)) == ["reference scores"]  # since it does not say that it is quantised


def test_a_quantised_server_passes_with_its_cost_and_a_broken_one_fails(tmp_path):
    with served(RECALL, quantization="int4", quantization_cache_dir=tmp_path, **ONE_WORKER) as mesh:
        sound = compared(mesh, RECALL, only=["decoding"])
        by_gap = compared(mesh, RECALL, "--tolerance", 1e-3)
        broken = compared(mesh, with_noise(tmp_path / "another", 1))
    assert (sound.status, sound.json["deployment"]["quantization"]) == (0, "int4")
    assert statuses(sound)["reference scores"] == "ok"
    assert finding(sound, "decoding")["tolerance"] == 1e-3
    cost = finding(sound, "reference KL")
    assert cost["figures"]["mean_kl"] > 1e-4
    assert f"{cost['figures']['same_top_token']:.1%}" in cost["detail"]
    assert list(blamed(by_gap)) == ["reference scores"]
    assert list(blamed(broken)) == ["reference scores", "reference KL"]


async def test_a_published_checkpoint_reports_its_method(fp8_v32):
    async with workers(fp8_v32, **ONE_WORKER) as pair:
        assert pair.decode.status.quantization == "fp8"


def test_a_quantised_checkpoint_is_no_reference(fp8_v32, tmp_path):
    with served(RECALL, **ONE_WORKER) as mesh:
        assert mesh.pair.decode.status.quantization == ""
        assert "give its unquantised original" in compared(mesh, fp8_v32).err
        modelopt = shutil.copytree(RECALL, tmp_path / "modelopt")
        (modelopt / "hf_quant_config.json").write_text(json.dumps({"quant_algo": "NVFP4"}))
        assert "give its unquantised original" in compared(mesh, modelopt).err


def test_positions_that_cannot_be_compared():
    uniform = torch.zeros(1, 4).log_softmax(1)
    for logprobs in {}, {"token_id:4": -1.0}:
        assert divergence(uniform, [Position("token_id:4", logprobs)]).mean_kl == math.inf
    with pytest.raises(Unchecked, match="return_tokens_as_token_ids"):
        divergence(uniform, [Position("a", {"a": -1.0})])


@pytest.mark.parametrize(
    ("flags", "is_invariant"),
    [({"tp_size": 2}, True), ({"tp_size": 2, "collectives": "fast"}, False)],
)
def test_fast_collectives_are_not_batch_invariant(flags, is_invariant):
    with served(RECALL, **flags, **ONE_WORKER) as mesh:
        ran = verify(mesh, "--json", only=[])
    assert ran.json["deployment"]["is_exact"] == is_invariant


@pytest.mark.parametrize(("device", "across_layouts"), [("cpu", True), ("cuda", False)])
def test_gpus_round_alike_only_at_one_layout(device, across_layouts):
    facts = {"device": device, "kernels": "the same", "batch_invariant": True}
    worker = Worker.model_construct(ranks=2, cp_size=1, dp_size=1, **facts)
    assert worker.rounds_like(worker)
    assert worker.rounds_like(worker.model_copy(update={"dp_size": 2})) == across_layouts
