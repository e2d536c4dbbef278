"""What int4 costs granite, through `baton serve`."""

import pytest

from tests.mesh.test_clients import complete_tool_loops
from tests.support.checkpoints import GRANITE
from tests.support.mesh import serve
from tests.support.served import baton

COLOCATED = GRANITE, "--prefill-workers", 0


@pytest.fixture(scope="module")
def int4():
    with serve(*COLOCATED, "--quantization", "int4") as mesh:
        assert mesh.workers()[0]["quantization"] == "int4"
        yield mesh


def test_each_client_completes_a_tool_loop(int4):
    complete_tool_loops(int4)


def test_gsm8k_is_within_noise_of_bf16(int4, public_data, tmp_path):
    def run(mesh, name):
        folder = public_data / "gsm8k"
        baton(
            *("eval", "gsm8k", "--url", mesh.url, "--json", "--output", tmp_path / name),
            *("--data", folder / "test.jsonl", "--shots-data", folder / "shots.jsonl"),
            *("--offset", 1000, "--limit", 200, "--max-tokens", 256),
        )
        return tmp_path / name

    with serve(*COLOCATED) as bf16:
        runs = [run(bf16, "bf16"), run(int4, "int4")]
    comparison = baton("eval", "--compare", *runs, "--json").json
    print(comparison)
    assert not comparison["more_than_noise"]
