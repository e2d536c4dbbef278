"""`baton kernels`, in a process of its own because this one may have the interpreter on."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import baton_kernels.gpu
from baton_kernels.gpu.compilation import SHARED_BYTES, Compiled
from tests.support.mesh import BATON

MATRIX_KERNELS = {"attention", "experts", "index_scores", "latent_attention", "product"}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def report(cache):
    command = [*BATON, "kernels", "--json"]
    environment = os.environ | {"TRITON_CACHE_DIR": str(cache)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "mma"), [(90, "wgmma"), (100, "tcgen05")])
def test_every_kernel_fits_and_products_use_the_tensor_cores(report, arch, mma):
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


def test_a_binary_over_a_limit_is_at_fault():
    sound = Compiled("norm", "a step", 90, 32, 0, SHARED_BYTES[90], 0, None)
    assert sound.faults == []
    assert "has 8 bytes of spills" in replace(sound, spill_bytes=8).faults[0]
    assert "shared memory" in replace(sound, shared_bytes=sound.shared_bytes + 1).faults[0]
