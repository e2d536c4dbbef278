"""DeepSeek-V4's checkpoints: each published format, and what is refused."""

import json

import pytest
import torch

from baton_cli.verify.checks.reference import Reference
from baton_core.errors import StartupError
from baton_core.generation import Sampling
from baton_engine.models.registry import read_config
from baton_engine.ranks.loading import open_checkpoint, preflight
from baton_kernels import Ops
from tests.support.checkpoints import random_prompt
from tests.support.odd_checkpoints import edit_config, edit_weights
from tests.support.oracle import Oracle
from tests.support.v4 import TINY
from tests.support.workers import Worker, generation, settings_for, workers
from tools.random_v4 import FLASH, FP4, FP8, PRO, write

# Whole blocks of FP8, which transformers needs to find the scales.
WHOLE_BLOCKS = TINY | {
    "hidden_size": 256, "num_attention_heads": 4, "o_groups": 2, "head_dim": 128,
    "q_lora_rank": 128, "o_lora_rank": 128, "moe_intermediate_size": 128, "n_routed_experts": 4,
}  # fmt: skip
DSPARK = {"dspark_block_size": 5, "dspark_target_layer_ids": [0, 1, 2]}
TABLE = "layers.0.ffn.gate.tid2eid"


async def check(folder, judge=None, length=135, **flags):
    prompt = random_prompt(length)
    async with workers(folder, prefill_workers=0, **flags) as pair:
        reply = await pair.generate(generation(prompt, 4))
    (judge or Oracle(folder)).check(prompt, reply)
    return pair.decode


@pytest.mark.parametrize("quantised", [FP4, FP8], ids=["instruct", "base"])
async def test_transformers_reads_the_same_quantised_files_alike(quantised, tmp_path):
    folder = write(tmp_path, WHOLE_BLOCKS | quantised)
    worker = await check(folder, length=40)
    layer = worker.ranks[0].model.layers[0]
    assert layer.self_attn.wq_b.scales is not None
    assert (layer.mlp.experts.matrices[0].grouped is not None) == (quantised is FP4)
    Reference(str(folder))


def test_a_partial_block_of_fp8_is_no_reference(random_model):
    with pytest.raises(StartupError, match="transformers may misread"):
        Reference(str(random_model("v4", 1).folder))


async def test_on_the_reference_ops(random_model):
    written = random_model("v4", 1)
    await check(written.folder, written.judge, ops=Ops(torch.float32), chunked_prefill_size=50)


async def test_a_last_layer_that_routes_by_token_with_repeated_experts(tmp_path):
    """It runs only for the sampled token, whose id must follow it to another rank."""
    folder = write(tmp_path, TINY | {"num_hash_layers": 3})
    edit_weights(folder, lambda stored: stored[TABLE].floor_divide_(3))
    await check(folder, length=30, tp_size=4, attn_cp_size=2)


@pytest.mark.release
@pytest.mark.parametrize("ratios", [[0, 0, 0], [128, 128, 128], [4, 4, 4]], ids=str)
async def test_layers_of_one_kind(ratios, tmp_path):
    await check(write(tmp_path, TINY | {"compress_ratios": ratios}), chunked_prefill_size=45)


def test_the_config_that_transformers_saves_means_the_same(random_model, tmp_path):
    written = random_model("v4", 0)
    written.judge._model.config.save_pretrained(tmp_path)
    assert "compress" in json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    saved = read_config(tmp_path)
    published = written.config
    for key in ("rope_parameters", "window_rope_theta", "qk_rope_head_dim"):
        assert getattr(saved, key) == getattr(published, key)
    for question in ("ratio_of", "routes_by_token"):
        answers = [[getattr(each, question)(i) for i in range(4)] for each in (saved, published)]
        assert answers[0] == answers[1]


@pytest.mark.parametrize("algorithm", ["EAGLE", "NEXTN"])
def test_dspark_is_refused_by_name_from_the_config_alone(algorithm, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FLASH | DSPARK))
    with pytest.raises(StartupError, match=f"{algorithm} .* drafts with DSpark; NGRAM works"):
        preflight(settings_for(tmp_path, speculative_algorithm=algorithm), "decode")


async def test_ngram_works_beside_the_tensors_of_dspark(tmp_path):
    folder = write(tmp_path, TINY | DSPARK | {"num_nextn_predict_layers": 0})
    edit_config(folder, num_nextn_predict_layers=1)
    theirs = ("mtp.0.main_proj.weight", "mtp.2.markov_head.markov_w1.weight")
    edit_weights(folder, lambda stored: stored.update({name: torch.ones(2) for name in theirs}))
    request = generation(random_prompt(30), 20, Sampling(temperature=0, logit_bias={7: 50}))
    async with workers(folder, prefill_workers=0, speculative_algorithm="NGRAM") as pair:
        reply = await pair.generate(request)
    assert reply.stats.accepted_tokens
    Oracle(folder).check(request.prompt, reply)
    assert not open_checkpoint(pair.decode.ranks[0].config).warnings


@pytest.mark.parametrize(
    ("changes", "flags", "complaint"),
    [
        ({"compress_ratios": [0, 2, 1]}, {}, "compress_ratios"),
        ({"compress_ratios": [0, 4]}, {}, "an entry for each of num_hidden_layers"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, {}, "must be 4 and 128"),
        ({"scoring_func": "sigmoid"}, {}, "scoring_func"),
        ({"n_shared_experts": 2}, {}, "n_shared_experts"),
        ({"o_groups": 2}, {"tp_size": 4}, "2 groups of attention heads cannot be split over 4"),
        ({}, {"page_size": 48}, "--page-size that divides 128, or is a multiple"),
    ],
)
def test_what_cannot_work_is_refused_from_the_config_alone(changes, flags, complaint, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes))
    with pytest.raises(StartupError, match=complaint):
        preflight(settings_for(tmp_path, **flags), "decode")


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda stored: stored[TABLE][5].fill_(8), "tid2eid must hold numbers from 0 to 7"),
        (lambda stored: stored.update({TABLE: stored[TABLE].float()}), "tid2eid has the type"),
        (
            lambda stored: stored.update({"layers.0.attn.compressor.ape": torch.ones(4, 96)}),
            "hold layers.0.attn.compressor.ape, which the model of config.json has no place for",
        ),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(edit, complaint, tmp_path):
    edit_weights(write(tmp_path, TINY), edit)
    with pytest.raises(StartupError, match=complaint):
        Worker(settings_for(tmp_path), "decode")


@pytest.mark.parametrize(("name", "config"), [("Flash", FLASH), ("Pro", PRO)])
def test_the_full_size_configs_are_the_published_ones(name, config, public_data):
    path = public_data / "configs" / f"deepseek-ai--DeepSeek-V4-{name}_config.json"
    assert config.items() <= json.loads(path.read_text()).items()
