"""Which checkpoints the gateway, the workers and `baton plan` refuse, from config.json alone."""

import json
import shutil
from functools import partial
from typing import get_args

import pytest

from baton_core.checkpoint.architectures import ARCHITECTURES, ROPE_TYPES
from baton_core.errors import StartupError
from baton_engine.models.registry import FAMILIES, read_config
from baton_engine.models.rope import Rope
from baton_engine.ranks.loading import open_checkpoint, preflight
from baton_gateway.model import Model
from tests.support.odd_checkpoints import edit_config, edit_weights
from tests.support.served import baton
from tests.support.workers import settings_for


@pytest.fixture
def config_of(random_model, tmp_path):
    """A folder with nothing but a family's config.json, changed."""

    def write(family, changes):
        config = json.loads((random_model(family, 1).folder / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return write


def refusals(folder):
    """Of the gateway, of each kind of worker, and of the plan."""
    settings = settings_for(folder)
    messages = {baton("plan", folder).err.removeprefix("baton: error: ").strip()}
    for start in Model, partial(preflight, role="prefill"), partial(preflight, role="decode"):
        with pytest.raises(StartupError) as error:
            start(settings)
        messages.add(str(error.value))
    return messages


def test_the_table_and_the_engine_agree():
    assert ARCHITECTURES.keys() == FAMILIES.keys()
    tags = [get_args(rule.model_fields["rope_type"].annotation) for rule in get_args(Rope)]
    assert sorted(tags) == [(name,) for name in sorted(ROPE_TYPES)]


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen2", {"architectures": ["Qwen2VLForConditionalGeneration"]}, "unknown architecture"),
        ("qwen2", {"architectures": "Qwen2ForCausalLM"}, "architectures must be a list"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "rope_scaling: the type mrope"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3", {"model_type": "qwen3_5"}, "describes Qwen3.5"),
        ("qwen3_moe", {"model_type": "qwen3_next"}, "describes Qwen3-Next"),
        ("glm", {"model_type": "glm5_next"}, "describes GLM-5.3-Flash"),
        ("glm", {"layer_types": ["linear_attention"] * 6}, "layer_types"),
        ("glm", {"rope_parameters": {"rope_type": "longrope"}}, "the type longrope"),
        ("kimi_k25", {"model_type": "kimi_k3"}, "describes Kimi-K3"),
        ("kimi_k25", {"text_config": {"model_type": "kimi_linear"}}, "linear attention"),
        ("kimi_k25", {"text_config": {"model_type": "llama"}}, "names two models"),
        ("kimi_k25", {"text_config": "kimi_k2"}, "text_config must be an object"),
    ],
)
def test_every_part_refuses_another_model_in_the_same_words(family, changes, named, config_of):
    [message] = refusals(config_of(family, changes))
    assert named in message


def test_v41_is_refused_by_name(public_data, tmp_path):
    published = public_data / "configs" / "deepseek-ai--DeepSeek-V4.1-Flash_config.json"
    shutil.copyfile(published, tmp_path / "config.json")
    [message] = refusals(tmp_path)
    assert "describes DeepSeek-V4.1" in message


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"num_experts_per_tok": 25}, "at most num_experts"),
        ("glm", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("glm", {"indexer_types": ["shared"] * 6}, "give the first layer an indexer"),
        ("glm", {"indexer_types": ["full"] * 5}, "cover each of num_hidden_layers"),
        ("glm", {"indexer_types": ["pooled"] * 6}, "indexer_types"),
        ("glm", {"indexer_types": None, "index_topk_pattern": "FSX"}, "index_topk_pattern"),
        ("kimi_k25", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_the_engine_refuses_a_value_that_it_cannot_honour(family, changes, named, config_of):
    with pytest.raises(StartupError, match=named):
        read_config(config_of(family, changes))


def test_a_qwen3_moe_as_transformers_5_saves_it(random_model, tmp_path):
    written = random_model("qwen3_moe", 1)
    written.judge._model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=written.config.scheme.model_dump())
    assert read_config(tmp_path).model_dump(exclude={"dtype"}) == written.config.model_dump(
        exclude={"dtype"}
    )


def test_a_vision_tower_is_skipped_in_silence_and_a_stray_text_tensor_is_not(
    random_model, tmp_path
):
    folder = shutil.copytree(random_model("kimi_k25", 1).folder, tmp_path / "model")
    config, _ = preflight(settings_for(folder), "decode")
    checkpoint = open_checkpoint(config)
    tops = {name.partition(".")[0] for name in checkpoint.files}
    assert tops == {"language_model", "vision_tower", "mm_projector"}
    assert not checkpoint.warnings

    norm = "language_model.model.norm"
    edit_weights(folder, lambda t: t.update({f"{norm}.bias": t[f"{norm}.weight"].clone()}))
    with pytest.raises(StartupError, match=f"hold {norm}.bias"):
        open_checkpoint(config)
