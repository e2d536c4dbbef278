"""Folders that transformers reads in ways of its own give the answers that it gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_core.errors import StartupError
from baton_engine.config.engine_config import EngineConfig
from baton_engine.ranks.loading import open_checkpoint, preflight
from tests.support import odd_checkpoints
from tests.support.checkpoints import random_prompt, write_v32
from tests.support.odd_checkpoints import edit_config, edit_weights
from tests.support.oracle import Oracle, oracle
from tests.support.workers import generation, settings_for, workers

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


async def check(folder, length=70, **flags):
    prompt = random_prompt(length, vocab=384)
    async with workers(folder, **flags) as pair:
        Oracle(folder).check(prompt, await pair.generate(generation(prompt, prompt_logprobs=2)))


def blueprint_of(folder, **flags):
    return EngineConfig.read(folder, settings_for(folder, **flags), "decode")


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("form", ["tied_flag_with_own_head", "tied_only_head_saved"])
async def test_a_tied_flag(odd, form, tp_size):
    getattr(odd_checkpoints, form)(odd)
    await check(odd, tp_size=tp_size)


def test_a_stored_copy_of_a_tied_head_takes_no_memory(odd, caplog):
    edit_config(odd, tie_word_embeddings=True)
    edit_weights(odd, lambda tensors: tensors.update({HEAD: tensors[EMBEDDINGS].clone()}))
    config, ops = preflight(settings_for(odd), "decode")
    checkpoint = open_checkpoint(config)
    planned = config.inventory(config.published_layout(), ops)
    assert config.inventory(checkpoint.outline(), ops).weight_bytes == planned.weight_bytes
    assert not checkpoint.warnings


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN},
        {"rope_scaling": None, "rope_parameters": YARN | {"rope_theta": 500}},
        {"rope_scaling": YARN, "rope_theta": 500},
        {"rope_scaling": YARN, "original_max_position_embeddings": 16},
        {"rope_scaling": YARN | {"factor": None, "beta_fast": None}},
        {"rope_scaling": YARN | {"truncate": False, "attention_factor": 1.5}},
        {"rope_scaling": {"type": "linear", "rope_type": "yarn", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "default"}, "rope_theta": 500},
        {"hidden_act": "swish", "architectures": None, "partial_rotary_factor": 1.0},
    ],
    ids=str,
)
async def test_a_config_in_another_spelling(odd, changes):
    edit_config(odd, **changes)
    await check(odd)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        (
            {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 500}},
            "rope_theta of 500 is overridden, and 10000.0 is used, as in transformers; "
            "give it inside rope_scaling",
        ),
        ({"rope_theta": 500}, "rope_theta of 500 is overridden, and 10000.0 is used"),
        ({"sliding_window": 8}, "sliding_window has no effect"),
    ],
)
async def test_a_key_that_transformers_passes_over_draws_a_warning(odd, changes, warning, caplog):
    edit_config(odd, **changes)
    await check(odd)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        ({"type": "linear", "factor": 4}, 1024),
        ({"type": "linear", "factor": 4, "original_max_position_embeddings": 64}, 256),
        ({"type": "yarn", "factor": 2}, 512),
        (YARN | {"factor": 2}, 256),
        (YARN | {"factor": 8}, 512),
        (YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}, 256),
        ({"type": "dynamic", "factor": 4}, 256),
    ],
)
async def test_scaling_lengthens_the_context(odd, scaling, limit):
    edit_config(odd, rope_scaling=scaling)
    await check(odd, limit - 8)
    assert blueprint_of(odd).context_limit == limit
    with pytest.raises(StartupError, match=f"above the model's limit of {limit}") as refusal:
        blueprint_of(odd, context_length=limit + 1)
    assert ("dynamic rope_scaling" in str(refusal.value)) == (scaling.get("type") == "dynamic")


async def test_deepseeks_low_rank_norms_keep_their_own_epsilon(tmp_path):
    await check(write_v32(tmp_path, rms_norm_eps=0.05))


async def test_v32s_list_of_dense_layers_outranks_their_count(tmp_path):
    write_v32(tmp_path, first_k_dense_replace=2)
    edit_config(tmp_path, first_k_dense_replace=1, mlp_layer_types=["dense", "dense", "sparse"])
    await check(tmp_path)


@pytest.mark.parametrize("model", ["v32", "granite"])
async def test_experts_saved_under_transformers_own_names(model, request, tmp_path):
    oracle(request.getfixturevalue(model))._model.save_pretrained(
        tmp_path, save_original_format=False
    )
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    await check(tmp_path, tp_size=2)


@pytest.mark.parametrize("stale", ["shards", "shards and index", "whole"])
async def test_weights_saved_over_older_ones(odd, stale, caplog):
    weights = load_file(odd / "model.safetensors")
    older = {name: tensor * 2 for name, tensor in weights.items()}
    save_file(older, odd / "model-00001-of-00001.safetensors", {"format": "pt"})
    if stale != "shards":
        index = {
            "metadata": {},
            "weight_map": dict.fromkeys(older, "model-00001-of-00001.safetensors"),
        }
        (odd / "model.safetensors.index.json").write_text(json.dumps(index))
    if stale == "whole":
        edit_config(odd, transformers_weights="model.safetensors.index.json")
    await check(odd)
    unread = "model.safetensors" if stale == "whole" else "model-00001-of-00001.safetensors"
    assert f"these weight files are not read: {unread}" in caplog.text


async def test_a_draft_layer_in_a_file_of_its_own(v32, tmp_path):
    folder = shutil.copytree(v32, tmp_path / "model")
    draft = {}

    def take_draft_layer(tensors):
        names = [name for name in tensors if name.startswith("model.layers.3.")]
        draft.update({name: torch.clone(tensors.pop(name)) for name in names})

    edit_weights(folder, take_draft_layer)
    save_file(draft, folder / "mtp.safetensors")
    assert draft
    await check(folder, speculative_algorithm="EAGLE")
