"""The published configs at full size, on meta tensors: their plans, and their rehearsals."""

import json
import shutil
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from baton_core.settings import Settings, flag
from baton_engine.config.engine_config import EngineConfig
from baton_engine.rehearsal.steps import SyntheticStep
from baton_engine.rehearsal.worker import rehearse
from baton_kernels import Ops
from tests.support.served import baton
from tools.rehearse import H200_BYTES


class Published(NamedTuple):
    billions: float  # of parameters without the MTP layer, as its publisher states them
    token_bytes: int  # in a decode rank's KV cache, under the flags
    flags: dict  # under which it fits H200s


def nodes(ranks):
    return {"nnodes": ranks // 8, "dist_init_addr": "node0:5000"} if ranks > 8 else {}


def dp(ranks):
    return {"tp_size": ranks, "dp_size": ranks, "enable_dp_attention": True, **nodes(ranks)}


EAGLE = {"speculative_algorithm": "EAGLE"}
FP8_CACHE = {"kv_cache_dtype": "fp8_e4m3"}
KV_HEAD = 2 * 128 * 2  # a key and a value in bf16
LATENT = (512 + 64) * 2
FP8_LATENT = 512 + 4 * 4 + 64 * 2
FP8_ENTRY = 448 + 4 * 4 + 64 * 2
INDEX_KEY = 128 + 4
PUBLISHED = {
    "deepseek-ai--DeepSeek-V4-Flash": Published(
        284, round(21 * (1024 + INDEX_KEY) / 4 + 20 * 1024 / 128), dp(8) | EAGLE
    ),
    "deepseek-ai--DeepSeek-V4-Pro": Published(
        1573,  # Baton's own count, since its publisher states only 1.6T
        round(30 * (FP8_ENTRY + INDEX_KEY) / 4 + 31 * FP8_ENTRY / 128),
        {"tp_size": 16, "attn_cp_size": 8} | nodes(16) | EAGLE | FP8_CACHE,
    ),
    "Qwen--Qwen3-0.6B": Published(0.6, 28 * 8 * KV_HEAD, {}),
    "Qwen--Qwen3-30B-A3B": Published(30.5, 48 * 2 * KV_HEAD, {"tp_size": 2}),
    "Qwen--Qwen3-235B-A22B-FP8": Published(235, 94 * KV_HEAD, {"tp_size": 8}),
    "moonshotai--Kimi-K2-Instruct": Published(1026, 61 * LATENT, dp(16)),
    "moonshotai--Kimi-K2.5": Published(1026, 61 * LATENT, {"tp_size": 8}),
    "nvidia--DeepSeek-V3.2-NVFP4": Published(671, 62 * (LATENT + INDEX_KEY), dp(8) | EAGLE),
    "zai-org--GLM-5": Published(744, 79 * (LATENT + INDEX_KEY), dp(32) | EAGLE),
    "zai-org--GLM-5.2": Published(744, 78 * LATENT + 21 * INDEX_KEY, {"tp_size": 16} | nodes(16)),
    "zai-org--GLM-5.2-FP8": Published(
        744, 79 * FP8_LATENT + 22 * INDEX_KEY, {"tp_size": 8, "attn_cp_size": 8} | EAGLE | FP8_CACHE
    ),
}
STEPS = [
    SyntheticStep(decoding=1, context=4096),
    SyntheticStep(prompts=1, prompt_tokens=601),
    SyntheticStep(prompts=1, prompt_tokens=8192, context=4096),
]
pytestmark = pytest.mark.release


@pytest.fixture
def folder(name, public_data, tmp_path):
    for path in (public_data / "configs").glob(f"{name}_*"):
        shutil.copyfile(path, tmp_path / path.name.removeprefix(f"{name}_"))
    return tmp_path


def gpu_config(folder, role, flags):
    settings = Settings.load(model_path=str(folder), **flags)
    return EngineConfig.read(folder, settings, role, torch.device("cuda"))


def test_every_config_has_a_row(public_data):
    names = {path.name.partition("_")[0] for path in (public_data / "configs").iterdir()}
    assert names == {*PUBLISHED, "deepseek-ai--DeepSeek-V4.1-Flash"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_has_a_plan(name, folder):
    flags = PUBLISHED[name].flags
    words = [flag(key) if on is True else f"{flag(key)}={on}" for key, on in flags.items()]
    ran = baton("plan", folder, *words, "--prefill-workers", 0, "--json")
    [decode] = ran.json
    assert ran.status == 0 and decode["concurrent_requests"] > 0
    assert decode["bytes_per_token"] == PUBLISHED[name].token_bytes
    print(f"{decode['weight_bytes'] / 2**30:.1f} GiB a rank, and {decode['tokens']:,} tokens")


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_has_its_publishers_number_of_parameters(name, folder):
    config = gpu_config(folder, "decode", {})
    config = replace(config, model=config.model.model_copy(update={"quantization_config": None}))
    layout = config.published_layout()
    config.inventory(layout, Ops(config.dtype))
    billions = sum(torch.Size(shape).numel() for shape in layout.shapes.values()) / 1e9
    assert billions == pytest.approx(PUBLISHED[name].billions, rel=0.01)


@pytest.mark.parametrize("name", ["Qwen--Qwen3-235B-A22B-FP8", "zai-org--GLM-5.2-FP8"])
def test_the_modules_that_it_leaves_unquantised_are_batons(name, folder):
    """These lists were made from the real checkpoints, so they show which layers have what."""
    config = gpu_config(folder, "decode", EAGLE if "GLM" in name else {})
    layout = config.published_layout()
    config.inventory(layout, Ops(config.dtype))
    tensors = (name for name in layout.shapes if not name.endswith("_scale_inv"))
    ours = {name.removesuffix(".weight") for name in tensors}
    listed = json.loads((folder / "config.json").read_text())["quantization_config"]
    theirs = {
        name.replace("indexers_proj", "indexer.weights_proj")
        for name in listed["modules_to_not_convert"]
    }
    assert theirs <= ours
    assert {name for name in ours if name.endswith("indexer.k_norm")} <= theirs


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_full_size_rank_stays_within_its_budget(name, folder):
    flags = PUBLISHED[name].flags | {"prefill_workers": 0, "cuda_graph_max_bs": 1}
    config = replace(gpu_config(folder, "decode", flags), warms_up=False)
    steps = fitting(STEPS, config)
    [rank] = rehearse(config, steps, H200_BYTES, routing="worst", every_rank=False)
    assert rank.steps[STEPS[0]].graphs == 2
    assert rank.overhead.activations < rank.free_bytes
    for step in steps:
        assert step.prompt_tokens <= rank.chunk_size
        assert 0 < rank.steps[step].peak_bytes <= rank.overhead.activations


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_ranks_agree_and_the_warm_up_compiles_every_variant(name, folder):
    """Seven layers have every kind. One rank shows the variants, and all of them any hang."""
    flags = PUBLISHED[name].flags | {"prefill_workers": 0, "cuda_graph_max_bs": 1}
    config = gpu_config(folder, "decode", flags | {"max_running_requests": 16})
    config = replace(config, model=config.model.model_copy(update={"num_hidden_layers": 7}))
    steps = fitting(STEPS, config)
    [first] = rehearse(config, steps, H200_BYTES, every_rank=False)
    assert not first.late_variants
    ranks = rehearse(replace(config, warms_up=False), steps[:2], H200_BYTES)
    assert [bool(rank.steps[steps[1]].collectives) for rank in ranks] == [
        len(ranks) > 1
    ] * config.layout.ranks


def fitting(steps, config):
    return [
        replace(step, prompt_tokens=min(step.prompt_tokens, config.chunk_size)) for step in steps
    ]
