"""`baton kernels`: what the compiler makes of the kernels at V3.2's widths."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer

import baton_kernels.gpu
from baton_cli.kernels import judge
from baton_kernels.gpu.compilation import SHARED_BYTES, Binary, CompilationError
from baton_kernels.gpu.pages import copy_pages_kernel
from baton_kernels.gpu.variants import RecordingTarget
from baton_kernels.stacks import REFERENCE_TRITON
from tests.support.mesh import BATON

MATRIX_KERNELS = {
    "attention",
    "compressed_attention",
    "expanded_attention",
    "experts",
    "index_scores",
    "latent_attention",
    "product",
}


@pytest.fixture(scope="module", params=[90, pytest.param(100, marks=pytest.mark.release)])
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def cache(arch, tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def report(arch, cache):
    command = [*BATON, "kernels", "--json", "--arch", f"sm_{arch}"]
    environment = os.environ | {"TRITON_CACHE_DIR": str(cache)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_every_kernel_fits_and_products_use_the_tensor_cores(report, arch):
    mma = {90: "wgmma", 100: "tcgen05"}[arch]
    sources = "".join(path.read_text() for path in Path(baton_kernels.gpu.__path__[0]).glob("*.py"))
    rows = [(row["kernel"].split()[0], row) for row in report if row["arch"] == f"sm_{arch}"]
    assert {name for name, _ in rows} == set(re.findall(r"def (\w+)_kernel\(", sources))
    for name, row in rows:
        assert 0 < row["registers"] <= 255, row
        assert row["spill_bytes"] == 0, row
        assert row["shared_bytes"] <= SHARED_BYTES[arch], row
        assert row["mma"] == (mma if name in MATRIX_KERNELS else None), row


@pytest.mark.slow
@pytest.mark.usefixtures("report")
@pytest.mark.parametrize("name", ["quantise", "write_cache", "index_scores", "latent_attention"])
def test_a_gpu_narrows_straight_from_float32_to_the_nearest_even(cache, name):
    """The interpreter takes another path, so only the instructions can show this."""
    ptx = "".join(path.read_text() for path in cache.glob(f"*/{name}_kernel.ptx"))
    casts = set(re.findall(r"cvt\S*\.(?:e4m3|b?f16)(?:x2)?\.(?:f32|b?f16x2)\b", ptx))
    assert casts
    assert casts <= {"cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.bf16x2.f32", "cvt.rn.bf16.f32"}


@pytest.mark.slow
def test_variants_are_distinct_exactly_when_their_binaries_are(report, cache):
    assert len(list(cache.glob("*/*.cubin"))) == len(report)


SOUND = Binary("norm", 90, 32, 0, SHARED_BYTES[90], 0, None)


@pytest.mark.parametrize("version", [REFERENCE_TRITON, "3.6.0"])
def test_a_binary_that_cannot_be_launched_fails_under_any_triton(version, capsys):
    judge([("norm", SOUND)], version)
    with pytest.raises(typer.Exit):
        judge([("norm", replace(SOUND, shared_bytes=SOUND.shared_bytes + 1))], version)
    assert "norm on sm_90 has 232449 bytes of shared memory" in capsys.readouterr().err


def test_a_spill_fails_under_the_reference_triton_and_is_a_warning_under_others(capsys):
    spilling = [("norm", replace(SOUND, spill_bytes=8))]
    judge(spilling, "3.8.0")
    assert capsys.readouterr().err.startswith("warning: under Triton 3.8.0, norm on sm_90 has 8")
    with pytest.raises(typer.Exit):
        judge(spilling, REFERENCE_TRITON)
    assert capsys.readouterr().err == "norm on sm_90 has 8 bytes of spills\n"


@pytest.mark.slow
def test_a_launch_that_does_not_compile_is_named(compiler):
    target = RecordingTarget.for_arch(90)
    operands = [torch.empty(4, dtype=each) for each in (torch.int64, torch.uint8, torch.int32)]
    target.launch(copy_pages_kernel, (1,), *operands, GATHER=True, ALIGNMENT=1, CHUNK=100)
    (future,) = compiler.submit(target.launches, 90)
    with pytest.raises(CompilationError, match=r"copy_pages_kernel.*sm_90.*power of 2"):
        future.result()
