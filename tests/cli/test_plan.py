import asyncio
import json
import shlex

import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from baton_core.errors import StartupError
from baton_core.settings import flag
from baton_engine.config.engine_config import EngineConfig
from baton_engine.weights.sources import Checkpoint
from baton_kernels import Ops
from tests.support.checkpoints import random_prompt
from tests.support.deployments import as_written
from tests.support.tiers import disk, until_written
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
    as_on_gpu = settings_for(fp8_v32, tp_size=2, dtype="bfloat16", collectives="fast")
    config = EngineConfig.read(fp8_v32, as_on_gpu, "decode")
    topology, loaded = config.topology(0), []
    config.load(Checkpoint(fp8_v32), Ops(config.dtype), topology, loaded.append)
    assert sum(loaded) == planned


def used_bytes(worker):
    parts = ("weight", "cache", "activation", "graph", "transfer_buffer", "runtime")
    return sum(worker[f"{part}_bytes"] for part in parts)


def suggestions(result):
    lines = [line for line in result.stdout.splitlines() if line.startswith("  --")]
    return [shlex.split(line, comments=True) for line in lines]


def test_the_rows_add_up_to_no_more_than_the_device(real):
    arguments = [*as_written("dp", real), "--mem-fraction-static", 1]
    for worker in json.loads(plan(*arguments, "--json").stdout):
        assert 143_700 < used_bytes(worker) / 2**20 <= 143_771
        assert (worker["graph_bytes"] > 0) == (worker["role"] == "decode")


def test_a_lowered_chunk_is_shown(real):
    text = plan(*as_written("cp", real), "--chunked-prefill-size", 131_072).stdout
    prefill, decode = text.split("\ndecode:")
    assert "131,072 tokens" in prefill and "lowered" not in prefill and "lowered" in decode
    assert all(row in decode for row in ("activations", "CUDA graphs", "transfer buffers"))


def test_the_layouts_that_it_names_fit(real):
    command = [*as_written("cp", real), "--device", "H100"]
    result = plan(*command)
    named = suggestions(result)
    assert result.exit_code == 1 and len(named) >= 2
    for flags in named:
        assert flags[flags.index("--nnodes") + 1] == str(2 * int(flags[1]) // 8)
        assert plan(*command, *flags).exit_code == 0
    assert named[0][:2] == ["--tp-size", "16"]


def test_it_says_so_when_no_layout_fits(v32):
    result = plan(v32, "--device", "1GiB")
    assert result.exit_code == 1 and "no worker of up to 64 ranks fits" in result.stdout


def test_decoding_under_cp_is_costed_against_dp(real):
    command = [*as_written("cp", real), "--prefill-workers", 0]
    result = plan(*command)
    [flags] = suggestions(result)
    [with_dp] = json.loads(plan(*command, *flags, "--json").stdout)
    assert result.exit_code == 0 and "whole copy of the KV cache" in result.stdout
    assert (with_dp["ranks"], with_dp["dp_size"], with_dp["cp_size"]) == (8, 8, 1)
    assert f"holds {8 * with_dp['tokens']:,} tokens" in result.stdout


@pytest.mark.parametrize(("tokens", "requests"), [(160, 12), (161, 10), (16, 40), (2000, 0)])
def test_requests_at_once_are_bounded_by_pages_and_by_the_limit(v32, tokens, requests):
    layout = ["--tp", 2, "--dp", 2, "--enable-dp-attention"]
    limits = ["--max-total-tokens", 960, "--max-running-requests", 40]
    result = plan(v32, *layout, *limits, "--request-tokens", tokens)
    assert f"requests at once  {requests} of {tokens:,} tokens" in result.stdout


@pytest.mark.parametrize(
    ("bandwidth", "rate"),
    [
        *((text, 50e9) for text in ("400Gb/s", "50GB/s", "400 Gbps", "400gbit/s", "0.4Tb/s")),
        ("512MiB/s", 2**29),
    ],
)
def test_the_hand_off_takes_its_bytes_over_the_bandwidth(v32, bandwidth, rate):
    _, decode = json.loads(plan(v32, "--bandwidth", bandwidth, "--json").stdout)
    assert decode["handoff_seconds"] == pytest.approx(decode["handoff_bytes"] / rate)


@pytest.mark.parametrize("bandwidth", ["400", "fast", "0GB/s"])
def test_a_bandwidth_needs_a_size_and_a_unit(v32, bandwidth):
    with pytest.raises(StartupError, match=f"--bandwidth {bandwidth}: give"):
        plan(v32, "--bandwidth", bandwidth)


def test_workers_on_one_gpu_fit_in_it_together(v32):
    flags = ["--gpus-per-node", 1, "--device", "8GiB", "--json"]
    used = sum(map(used_bytes, json.loads(plan(v32, *flags).stdout)))
    assert 7.99 < used / 2**30 <= 8


def test_on_known_gpus_the_plan_is_colocated_where_serve_would_be(v32):
    nodes = "--tp", 4, "--gpus-per-node", 2, "--nnodes", 2, "--dist-init-addr", "node0:5000"
    [explicit] = json.loads(plan(v32, *nodes, "--prefill-workers", 0, "--json").stdout)
    result = plan(v32, *nodes, "--json")
    assert json.loads(result.stdout) == [explicit] and "are colocated" in result.stderr
    kept = plan(v32, "--tp", 2, "--gpus-per-node", 2, "--json")  # there may be many such nodes
    assert [worker["role"] for worker in json.loads(kept.stdout)] == ["prefill", "decode"]


def test_a_plan_for_two_workers_also_says_what_one_node_would_run(real):
    [alone] = json.loads(plan(real, "--tp", 8, "--prefill-workers", 0, "--json").stdout)
    text = plan(real, "--tp", 8).stdout
    assert f"colocated: 8 rank(s), DP 1, CP 1.\nIt holds {alone['tokens']:,} tokens" in text


def test_half_a_deployment_is_planned_alone_over_all_its_nodes(v32):
    nodes = ["--nnodes", 2, "--dist-init-addr", "node0:1", "--device", "cuda"]
    text = plan(
        v32, "--tp", 2, "--enable-prefill-cp", "--disaggregation-mode=prefill", *nodes
    ).stdout
    assert "on 2 × H200" in text and "prefill: 2 rank(s), DP 1, CP 2, over 2 nodes" in text
    assert "decode" not in text


@pytest.mark.parametrize(
    "flags", ["-dp 8 --max-num-seqs 4", "--tp 8 --attn-dp-size 8", "--tp 8 --dp 2"]
)
def test_the_layouts_that_it_names_override_a_peers_flags(real, flags):
    command = [real, *flags.split(), "--device", "H100"]
    lines = [line for line in plan(*command).stdout.splitlines() if line.startswith("  --")]
    assert len(lines) == 2
    for line in lines:
        workers = json.loads(plan(*command, *shlex.split(line, comments=True), "--json").stdout)
        devices = sum(worker["workers"] * worker["ranks"] for worker in workers)
        tokens = workers[-1]["tokens"] * workers[-1]["dp_size"]
        assert line.endswith(f"# {devices} GPU(s); a decode worker holds {tokens:,} tokens")


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--tool-call-parser qwen3_coder", "--tool-call-parser qwen3_coder: choose from"),
        ("--reasoning-parser r2", "--reasoning-parser r2: choose from"),
        ("--chat-template FILE", "--chat-template: .*file"),
        ("--model-loader-extra-config.num_threads 0", "num_threads"),
        ("--tls-cert FILE --tls-key FILE", "--tls-cert"),
        ("--nats-url nats://", "--nats-url names no server"),
        ("--redis-url redis://host:port", "--redis-url"),
    ],
)
def test_it_refuses_what_serve_would(v32, flags, problem, tmp_path):
    (tmp_path / "file").write_text("{% if %}")
    with pytest.raises(StartupError, match=problem):
        plan(v32, *flags.replace("FILE", str(tmp_path / "file")).split())


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_it_refuses_the_files_that_a_gateway_would(v32, name, tmp_path):
    (tmp_path / "config.json").write_bytes((v32 / "config.json").read_bytes())
    (tmp_path / name).write_text("{")
    with pytest.raises(StartupError, match=name):
        plan(tmp_path)


async def test_each_tiers_capacity_is_what_a_worker_gets(v32, tmp_path):
    flags = {"tp_size": 2, "prefill_workers": 0, "hicache_size": 0.02, "dtype": "bfloat16"}
    flags |= disk(tmp_path, hicache_storage_size=1, page_size=16, max_total_tokens=2048)
    words = [f"{flag(name)}={value}" for name, value in flags.items()]
    [planned] = json.loads(await asyncio.to_thread(lambda: plan(v32, *words, "--json").stdout))
    async with workers(v32, **flags) as pair:
        await pair.generate(generation(list(range(3, 20)), 1))
        await until_written(pair)
        sizes = pair.decode.status.tier_capacity_bytes, pair.decode.status.tier_used_bytes
    assert planned["host_tier_bytes"] == sizes[0]["host"] == pytest.approx(20e6, rel=0.02)
    assert planned["host_tier_tokens"] == pytest.approx(20e6 / planned["bytes_per_token"], rel=0.02)
    assert planned["disk_tier_tokens"] == pytest.approx(1e9 / sizes[1]["disk"] * 16, rel=0.01)
