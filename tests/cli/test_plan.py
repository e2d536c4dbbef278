import json

import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from baton_core.errors import StartupError
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.topology import Topology
from baton_engine.weights.sources import Checkpoint
from baton_kernels import Ops
from tests.support.checkpoints import random_prompt
from tests.support.deployments import as_written
from tests.support.workers import generation, settings_for, workers


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def real(public_data):
    return public_data / "deepseek-v3.2"


@pytest.mark.parametrize(("name", "token_bytes"), [("dp", 79_608), ("cp", 48_856)])
def test_both_deployments_fit_on_h200s_as_written(real, name, token_bytes):
    result = plan(*as_written(name, real))
    assert result.exit_code == 0
    assert result.stdout.count(f"bytes per token   {token_bytes:,}") == 2
    assert "16 × H200" in result.stdout and "--prefill-workers 0 it needs 8" in result.stdout


def test_a_model_that_does_not_fit_says_what_to_change(real):
    result = plan(real / "config.json", "--tp", 4, "--device", "80GB")
    assert result.exit_code == 1 and "raise --tp-size" in result.stdout


def test_an_unknown_device_is_named(v32):
    with pytest.raises(StartupError, match="--device Z80"):
        plan(v32, "--device", "Z80")


async def test_the_figures_are_those_of_a_running_worker(fp8_v32):
    flags = {"tp_size": 2, "speculative_algorithm": "EAGLE", "dtype": "bfloat16", "page_size": 8}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    _, planned = json.loads(plan(fp8_v32, *arguments, "--prompt-tokens=100", "--json").stdout)
    async with workers(fp8_v32, **flags) as pair:
        await pair.generate(generation(random_prompt(100)))
        assert pair.decode.status.kv_bytes_received == planned["handoff_bytes"]


def test_planned_weights_are_the_bytes_that_loading_counts(fp8_v32):
    planned = json.loads(plan(fp8_v32, "--tp=2", "--json").stdout)[0]["weight_bytes"]
    config = EngineConfig.read(
        fp8_v32, settings_for(fp8_v32, tp_size=2, dtype="bfloat16"), "decode"
    )
    topology, loaded = Topology.build(config.layout, 0), []
    config.load(Checkpoint(fp8_v32), Ops(config.dtype), topology, loaded.append)
    assert sum(loaded) == planned
