"""What a checkpoint's small files say of its quantisation: refusals, notices and sizes."""

import json
import shutil

import pytest

from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_engine.config.engine_config import EngineConfig
from baton_engine.models.registry import read_config
from baton_kernels import Ops
from tests.support.quantised import RECIPES, compressed, declare, group, modelopt
from tools.random_checkpoint import FP8_CONFIG, PUBLISHED, write_config

AWQ = RECIPES["awq"].config
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT4 = RECIPES["compressed-int4"].config
UNQUANTISED = {key: value for key, value in PUBLISHED.items() if key != "quantization_config"}


def one_group(*arguments, target="Linear", **keys):
    return compressed("pack-quantized", [group(target, *arguments, **keys)])


def config_with(folder, declared, file="config.json"):
    declare(write_config(folder, UNQUANTISED), declared, file)
    return read_config(folder)


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ("awq", "quantization_config must be an object"),
        ({"bits": 4}, "quant_method"),
        ({"quant_method": "quark"}, "quark"),
        (AWQ | {"bits": 8}, "quantization_config.bits"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"group_size": 16}, "group_size must be -1 or a multiple of 32, not 16"),
        (GPTQ | {"bits": 3}, "bits: Input should be 4 or 8, not 3"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"adapter": {"rank": 64}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "dynamic.+:.*mlp.bits"),
        (GPTQ | {"dynamic": {"-:*mlp": {}}}, "*mlp is not a regular expression"),
        (INT4 | {"format": "marlin-24"}, "marlin-24"),
        (INT4 | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (INT4 | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (INT4 | {"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, "kv_cache_scheme.type"),
        (INT4 | {"ignore": ["re:*mlp"]}, "*mlp is not a regular expression"),
        (one_group("int", 6, "group", 128), "group_0.weights.num_bits"),
        (one_group("int", 4, "group", 48), "group_size must be"),
        (one_group("int", 4, "group", 128, actorder="group"), "actorder"),
        (one_group("int", 8, "tensor"), "int8 with the strategy tensor"),
        (one_group("float", 8, "group", 32), "float8 with the strategy group"),
        (one_group("float", 8, "block", block_structure=[64, 64]), "block_structure"),
        (one_group("float", 8, "channel", target="Embedding"), "embedding table in FP8"),
    ],
)
def test_a_variant_that_is_not_supported(declared, named, tmp_path):
    with pytest.raises(StartupError) as error:
        config_with(tmp_path, declared)
    assert str(error.value).startswith(f"{tmp_path / 'config.json'} is not supported")
    assert named in str(error.value)


@pytest.mark.parametrize(
    ("file", "declared", "named"),
    [
        ("hf_quant_config.json", {"quant_algo": "W4A8_AWQ"}, "not W4A8_AWQ"),
        ("hf_quant_config.json", modelopt("NVFP4", group_size=32), "group_size of 16, not 32"),
        ("hf_quant_config.json", modelopt("FP8", kv_cache_quant_algo="NVFP4"), "kv_cache_quant"),
        ("hf_quant_config.json", modelopt("MIXED_PRECISION"), "needs quantized_layers"),
        (
            "hf_quant_config.json",
            modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "NVFP4_SVD"}}),
            "not NVFP4_SVD",
        ),
        ("quantize_config.json", {"bits": 2}, "bits"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 8}, "q_group_size"),
    ],
)
def test_a_variant_that_another_file_declares(file, declared, named, tmp_path):
    with pytest.raises(StartupError) as error:
        config_with(tmp_path, declared, file)
    assert str(error.value).startswith(f"{tmp_path / file} is not supported")
    assert named in str(error.value)


def test_gptqs_version_may_be_in_its_own_file_alone(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert config_with(tmp_path, GPTQ).scheme.format_of("model.layers.0.mlp.up_proj").version == 2


@pytest.mark.parametrize(
    ("name", "notices", "reads_fp8"),
    [
        ("awq", [], False),
        ("compressed-int8", ["activation scales"], False),
        ("compressed-fp8", ["activation scales", "FP8 KV cache"], True),
        ("compressed-mixture", [], False),
        ("modelopt-nvfp4", ["activation scales", "FP8 KV cache"], False),
        ("modelopt-fp8", ["activation scales"], True),
        ("modelopt-mixture", ["activation scales"], False),
    ],
)
def test_notices_and_whether_norms_feed_fp8(name, notices, reads_fp8, tmp_path):
    config = config_with(tmp_path, RECIPES[name].config, RECIPES[name].file)
    assert all(part in said for part, said in zip(notices, config.warnings, strict=True))
    assert config.has_fp8_weights == reads_fp8


def test_norms_do_not_feed_fp8_if_attention_is_skipped(tmp_path):
    assert config_with(tmp_path, FP8_CONFIG).has_fp8_weights
    skipping = RECIPES["compressed-fp8"].config | {"ignore": ["re:.*self_attn"]}
    assert not config_with(tmp_path, skipping).has_fp8_weights


# V3.2's parameters in one layer, from the widths in its paper.
_Q_AND_KV_A = 1536 * 7168 + 128 * 192 * 1536 + 576 * 7168
_HALF_OF_KV_B = 128 * 128 * 512
_O_PROJ = 7168 * 128 * 128
_INDEXER = 64 * 128 * 1536 + 128 * 7168 + 64 * 7168
_DENSE_MLP = 3 * 18432 * 7168
_EXPERTS = 257 * 3 * 2048 * 7168
_ROUTER = 256 * 7168
_TABLES = 2 * 129280 * 7168
_VECTORS = 61 * (2 * 7168 + 1536 + 512 + 2 * 128) + 58 * 256 + 7168
_PARAMETERS = (
    61 * (_Q_AND_KV_A + 2 * _HALF_OF_KV_B + _O_PROJ + _INDEXER)
    + 3 * _DENSE_MLP
    + 58 * (_EXPERTS + _ROUTER)
    + _TABLES
)


def planned_bytes(folder):
    config = EngineConfig.read(folder, Settings.load(dtype="bfloat16"), "decode")
    return config.inventory(config.published_layout(), Ops(config.dtype)).weight_bytes


def test_the_size_of_nvidias_v32_in_nvfp4(public_data, tmp_path):
    for name in ("config.json", "hf_quant_config.json"):
        published = public_data / "configs" / f"nvidia--DeepSeek-V3.2-NVFP4_{name}"
        shutil.copy(published, tmp_path / name)
    packed = 61 * _O_PROJ + 3 * _DENSE_MLP + 58 * _EXPERTS
    rows = 61 * 7168 + 3 * (2 * 18432 + 7168) + 58 * 257 * (2 * 2048 + 7168)  # a factor for each
    nvfp4 = packed // 2 + packed // 16 + 4 * rows
    assert planned_bytes(tmp_path) == nvfp4 + 2 * (_PARAMETERS - packed) + 4 * _VECTORS


def test_the_size_of_v32_in_awq(tmp_path):
    layers = [f"model.layers.{index}." for index in (0, 1, 2, 60, 61)]
    skipped = ["mlp.gate.", "indexer", *layers]
    config_with(tmp_path, AWQ | {"group_size": 128, "modules_to_not_convert": skipped})
    # Absorption transposes the keys' half of kv_b_proj, which is then held in bf16.
    packed = 57 * (_Q_AND_KV_A + _HALF_OF_KV_B + _O_PROJ + _EXPERTS)
    awq = packed // 2 + packed // 128 * 3  # a float16 scale and a byte for the zero
    assert planned_bytes(tmp_path) == awq + 2 * (_PARAMETERS - packed) + 4 * _VECTORS
