"""Compares every packer of the test recipes with its format's own library, byte for byte.

`test_quantisers.py` runs this in a process that has the libraries, and reads what it prints.
"""

import tempfile
from functools import singledispatch
from pathlib import Path

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.quant_utils import (
    QUANTIZATION_FP8,
    QUANTIZATION_FP8_PC_PT,
    to_quantized_weight,
)
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

from baton_engine.weights.schemes.declaration import read_scheme
from tests.support import packers
from tests.support.quantised import RECIPES

SHAPE = 384, 256


def assert_same_bytes(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        first, second = (each.reshape(-1).view(torch.uint8) for each in (tensor, theirs[name]))
        assert torch.equal(first, second), name


def linear_of(values):
    linear = torch.nn.Linear(*reversed(values.shape), bias=False)
    linear.weight.data = values
    return linear


def compress(format, packed, state, **weights):
    """What compressed-tensors stores for those values, its compressor, and its scheme."""
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress({"weight": packed.values} | state, scheme)
    assert_same_bytes(packed.tensors, stored)
    return stored, compressor, scheme


@singledispatch
def check(packer, packed, weight):
    """Asserts that the library packs the same bytes, and returns the values that it reads."""
    raise NotImplementedError(packer)


@check.register
def _(packer: packers.Awq, packed, weight):
    layer = WQLinear_GEMM.from_linear(
        linear_of(packed.values), 4, packer.group, scales=packed.scales.T, zeros=packed.zeros.T,
        device="cpu",
    )  # fmt: skip
    assert_same_bytes(packed.tensors, layer.state_dict())
    return dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, packer.group).T


@check.register
def _(packer: packers.Gptq, packed, weight):
    module = qlinear_torch_zp if packer.version == 1 else qlinear_torch
    layer = module.QuantLinear(packer.bits, packer.group, SHAPE[1], SHAPE[0], False, g_idx=True)
    layer.device = "cpu"
    layer.pack(linear_of(packed.values), packed.scales, packed.zeros, device="cpu")
    assert_same_bytes(packed.tensors, layer.state_dict())
    layer.scales = layer.scales.float()
    del layer.g_idx  # with it, `forward` works only for square matrices
    return layer(torch.eye(SHAPE[1])).T


@check.register
def _(packer: packers.PackQuantized | packers.IntQuantized, packed, weight):
    format = "pack-quantized" if isinstance(packer, packers.PackQuantized) else "int-quantized"
    zeros = (packed.zeros - 2 ** (packer.bits - 1)).to(torch.int8)
    state = {"weight_scale": packed.scales, "weight_zero_point": zeros}
    options = {"num_bits": packer.bits, "group_size": packer.group, "symmetric": packer.symmetric}
    stored, compressor, scheme = compress(format, packed, state, **options)
    return compressor.decompress(stored | {"weight_scale": packed.scales.float()}, scheme)["weight"]


@check.register
def _(packer: packers.Fp8, packed, weight):
    scales = packed.tensors[packer.scales]
    if packer.strategy != "block":
        by_tensor = packer.strategy == "tensor"
        algorithm = QUANTIZATION_FP8 if by_tensor else QUANTIZATION_FP8_PC_PT
        codes = to_quantized_weight(weight, scales.squeeze(), algorithm)
        assert_same_bytes(packed.tensors, {"weight": codes, packer.scales: scales})
    packed.tensors["weight_scale"] = packed.tensors.pop(packer.scales)
    blocks = [128, 128] if packer.strategy == "block" else None
    options = {"type": "float", "strategy": packer.strategy, "block_structure": blocks}
    state = {"weight_scale": scales}
    stored, compressor, scheme = compress("float-quantized", packed, state, **options)
    return compressor.decompress(stored, scheme)["weight"]


@check.register
def _(packer: packers.Nvfp4, packed, weight):
    if packer.library == "modelopt":
        codes, scales, factor = NVFP4QTensor.quantize(weight, 16)
        stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
        assert_same_bytes(packed.tensors, stored)
        options = {"scale": scales, "double_scale": factor, "block_sizes": {-1: 16}}
        return codes.dequantize(torch.float32, **options)
    scales, divisor = packed.tensors["weight_scale"].float(), packed.tensors["weight_global_scale"]
    state = {"weight": weight, "weight_scale": scales, "weight_global_scale": divisor}
    options = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    stored, _, scheme = compress("nvfp4-pack-quantized", packed, state, **options)
    # Its `decompress` takes these two steps in bf16.
    levels = unpack_fp4_from_uint8(stored["weight_packed"], *SHAPE, dtype=torch.float32)
    return dequantize(levels, scales, args=scheme.weights, global_scale=divisor)


@check.register
def _(packer: packers.Mxfp4, packed, weight):
    if packer.library == "compressed":
        scales = decompress_mx_scale(packed.tensors["weight_scale"]).float()
        state = {"weight": weight, "weight_scale": scales}
        options = {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8}
        stored, compressor, scheme = compress("mxfp4-pack-quantized", packed, state, **options)
        return compressor.decompress(stored, scheme)["weight"].float()
    codes, scales = MXFP4QTensor.quantize(weight, 32)
    ours = [each.view(torch.uint8) for each in packed.tensors.values()]
    theirs = [codes._quantized_data, scales.view(SHAPE[0], -1)]
    assert_same_bytes(dict(enumerate(ours)), dict(enumerate(theirs)))
    return codes.dequantize(torch.float32, scale=scales, block_sizes={-1: 32})


def check_config(recipe):
    """The library accepts it, and Baton reads the library's own form of it alike."""
    if recipe.config.get("quant_method") == "compressed-tensors":
        rewritten = QuantizationConfig.model_validate(recipe.config).model_dump(mode="json")
        original = recipe.config
    elif recipe.file == "hf_quant_config.json":
        rewritten = convert_hf_quant_config_format(recipe.config)
        original = recipe.config["quantization"]
    else:
        return
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (
            read_scheme(Path(folder), {"quantization_config": each})
            for each in (original, rewritten)
        )
    assert (ours.formats, ours.notices) == (theirs.formats, theirs.notices)


if __name__ == "__main__":
    weight = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    for name, recipe in RECIPES.items():
        check_config(recipe)
        for packer in filter(None, recipe.packers.values()):
            packed = packer(weight)
            assert torch.equal(check(packer, packed, weight), packed.values), packer
        print("agrees:", name)
