"""One GPU rank of a shallow V3.2 in four bits, on meta tensors."""

from dataclasses import replace

import pytest

from baton_engine.rehearsal.steps import SyntheticStep
from baton_engine.rehearsal.worker import MetaRank
from baton_kernels.gpu.matrices import Operand
from tools.random_checkpoint import PUBLISHED
from tools.rehearse import CP, DP, H200_BYTES, gpu_config

SHALLOW = PUBLISHED | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
AWQ = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": 128,
    "zero_point": True,
    "version": "gemm",
    "modules_to_not_convert": ["mlp.gate.", "indexer"],
}
NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "group_size": 16,
    "exclude_modules": ["lm_head", "*.indexer*", "*.kv_b_proj"],
}
STEPS = SyntheticStep(decoding=1, context=100), SyntheticStep(prompts=1, prompt_tokens=600)


def codes_by_kernel(trace):
    found = {}
    for variant in trace.triton_launches:
        if operands := [each for each in variant.args if isinstance(each, Operand)]:
            weight = operands[1]
            found.setdefault(variant.kernel, set()).add(weight.code and weight.code.value)
    return found


@pytest.mark.parametrize(
    ("scheme", "flags", "arch", "code"),
    [(AWQ, CP, 90, "int4"), (NVFP4, DP, 100, "fp4")],
    ids=["AWQ with split heads", "NVFP4 with replicas"],
)
def test_weights_stay_packed_and_the_kernels_unpack_them(scheme, flags, arch, code):
    flags = flags | {"cuda_graph_max_bs": 1}
    config = gpu_config(SHALLOW | {"quantization_config": scheme}, "decode", flags)
    config = replace(config, warms_up=False)
    rank = MetaRank(config, 0, H200_BYTES, arch)
    for step in STEPS:
        codes = codes_by_kernel(rank.run(*step.plans(config, rank.cache)))
        assert codes["experts_kernel"] == {code}
        assert code in codes["product_kernel"]
