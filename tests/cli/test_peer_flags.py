"""What the peers' command lines mean."""

import json
import os
import re
import shlex

import pytest

from tests.support.checkpoints import RECALL
from tests.support.command_lines import given, problems, read
from tests.support.manual import ROOT
from tests.support.served import baton

NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
DP8 = "--tp-size 8 --dp-size 8 --enable-dp-attention"
MTP = "--speculative-algorithm EAGLE --speculative-num-steps"


def connector(name, **fields):
    return f"--kv-transfer-config '{json.dumps({'kv_connector': name} | fields)}'"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--data-parallel-size 8", DP8),
        ("--data-parallel-size 8 --page-size 16", DP8),
        ("--tensor-parallel-size 8 --data-parallel-size 8 --enable-dp-attention", DP8),
        ("--tp 8 --dp-size 1 --attn-dp-size 8", DP8),
        ("--tp 8 --attention-data-parallel-size 8 --dp-size 1", DP8),
        ("--tp 2 --data-parallel-size 4", "--tp-size 2 --decode-workers 4"),
        ("-dp 8 --tp-size 4 --dp-size 1", "--tp-size 4"),
        ("-tp 2 -dp 2 -pcp 2", "--tp-size 8 --dp-size 2 --enable-dp-attention --attn-cp-size 2"),
        (
            "-tp 16 -n 2 -r 1 --master-addr ::1 --headless",
            "--tp-size 16 --nnodes 2 --node-rank 1 --dist-init-addr [::1]:29501",
        ),
        ("-dp 8 -dpl 8 -dpa node0", DP8),
        ("--context-length 128k", "--context-length 128000"),
        ("--context-length 128Ki", "--context-length 131072"),
        ("--max-total-tokens 1M", "--max-total-tokens 1000000"),
        ("--max-model-len 1M", "--context-length 1048576"),
        ("--max-model-len 25.6k", "--context-length 25600"),
        ("--context-length 9 --max-model-len -1", ""),
        ("--max-num-seqs 4 -dp 8", f"{DP8} --max-running-requests 32"),
        ("--max-num-seqs 4 --max-running-requests 9 -dp 8", f"{DP8} --max-running-requests 9"),
        ("--max-num-active-seqs 2 --max-num-seqs 4 -dp 8", f"{DP8} --max-running-requests 16"),
        ("--max-running-requests-cap 300", "--max-running-requests 300"),
        (
            "--max-num-queued-reqs 100 --max-num-seqs 4 -dp 8",
            f"{DP8} --max-running-requests 32 --max-queued-requests 68",
        ),
        ("--max-num-queued-reqs 10", "--max-running-requests 10 --max-queued-requests 0"),
        ("--max-num-seqs None --quantization None", ""),
        ("--no-enable-chunked-prefill", "--chunked-prefill-size -1"),
        ("--disable-chunked-prefill --max-num-batched-tokens 8K", "--chunked-prefill-size 8192"),
        ("--disable-prefix-caching", "--disable-radix-cache"),
        ("--disable-radix-cache --enable-prefix-caching", ""),
        ("--no-async-scheduling", "--disable-overlap-schedule"),
        ("--num-gpu-blocks-override 10 --block-size 64", "--max-total-tokens 640 --page-size 64"),
        ("--kv-cache-dtype bfloat16 --dtype bfloat16", "--dtype bfloat16"),
        ("--dtype float", "--dtype float32"),
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""", f"{MTP} 1"),
        ("-sc.method deepseek_mtp -sc.num_speculative_tokens=2", f"{MTP} 2"),
        ("--speculative_config.model M --spec-tokens 2", f"{MTP} 2"),
        ("--spec-model ngram", "--speculative-algorithm NGRAM"),
        (f"{MTP} 2 --speculative-num-draft-tokens 4", f"{MTP} 2 --speculative-num-draft-tokens 3"),
        ("--cuda-graph-bs 8 32 16", "--cuda-graph-max-bs 32"),
        (f"--max-cudagraph-capture-size 64 {MTP} 3", f"--cuda-graph-max-bs 16 {MTP} 3"),
        (
            "-cc.cudagraph_capture_sizes+ 1,8 -cc.cudagraph_capture_sizes+=4",
            "--cuda-graph-max-bs 8",
        ),
        ("-cc.cudagraph_mode=NONE -O3", "--disable-cuda-graph"),
        ("""--cuda-graph-config '{"decode": {"max_bs": 48}}'""", "--cuda-graph-max-bs 48"),
        ("--cuda-graph-backend-decode disabled", "--disable-cuda-graph"),
        ("--eplb-config.num_redundant_experts 32", "--ep-num-redundant-experts 32"),
        ("--profiler-config.torch_profiler_dir /p", "--profile-dir /p"),
        (
            "--kv-offloading-size 64 -tp 4 -dp 2",
            "--tp-size 8 --dp-size 2 --enable-dp-attention --enable-hierarchical-cache "
            "--hicache-size 17.179869184",
        ),
        (
            connector("OffloadingConnector", kv_connector_extra_config={"cpu_bytes_to_use": 2e9}),
            "--enable-hierarchical-cache --hicache-size 2",
        ),
        (
            "--file-storage-path /kv --hicache-storage-backend fast_file",
            "--hicache-storage-backend file --hicache-storage-dir /kv",
        ),
        ("--file-storage-path /kv", ""),
        ("--tool-call-parser auto --reasoning-parser auto", ""),
        ("--tool-call-parser qwen3_json", "--tool-call-parser hermes"),
        ("--reasoning-config.reasoning_parser glm45", "--reasoning-parser glm45"),
        ("--log-level WARNING", "--log-level warning"),
        ("--enable-log-requests", ""),
        ("--enable-log-requests --log-level DEBUG", "--log-requests --log-level debug"),
        ("--log-requests-level 1 --log-requests", ""),
        ("--tokenizer-path M/ --revision main --load-format safetensors", ""),
    ],
)
def test_a_peers_flags_keep_their_meaning(theirs, ours):
    assert given(f"M {theirs}") == given(f"M {ours}")


def test_batons_own_spellings_give_the_settings_that_they_name():
    """The other tests compare with these."""
    assert given(f"M {DP8} {MTP} 2 --context-length 128000 --disable-cuda-graph") == {
        "tp_size": 8,
        "dp_size": 8,
        "enable_dp_attention": True,
        "speculative_algorithm": "EAGLE",
        "speculative_num_steps": 2,
        "context_length": 128_000,
        "disable_cuda_graph": True,
    }


def test_the_manuals_examples_are_true():
    page = (ROOT / "docs" / "migrating.md").read_text()
    rows = re.findall(r"^\| (?:SGLang|vLLM)[^`]*`([^`]*)`[^|]*\| `([^`]*)` \|$", page, re.M)
    assert len(rows) > 15
    for theirs, ours in rows:
        assert given(f"M {theirs}") == given(f"M {ours}") != {}, theirs


def test_a_layout_takes_in_the_variables(monkeypatch):
    monkeypatch.setenv("BATON_TP_SIZE", "2")
    assert read("M -dp 4").settings.tp_size == 8
    monkeypatch.setenv("BATON_ENABLE_DP_ATTENTION", "1")
    assert given("M --data-parallel-size 2") == given("M --tp 2 --dp 2 --enable-dp-attention")


def test_a_child_is_not_translated_a_second_time(monkeypatch):
    settings = read("M -tp 2 -dp 4 --max-num-seqs 8 --served-model-name a b").settings
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert read("", "decode").settings == settings


def test_several_names_keys_and_origins():
    settings = read(
        """M --served-model-name a b c --model-aliases '{"c": {"thinking": true}}' """
        """--api-key k1 k2 --allowed-origins '["https://a.example", "https://b.example"]'"""
    ).settings
    assert settings.model_name == "a" and settings.api_keys == ["k1", "k2"]
    assert {name: each.thinking for name, each in settings.aliases.items()} == {
        "b": None,
        "c": True,
    }
    assert settings.allowed_origins == "https://a.example https://b.example"


@pytest.mark.parametrize(
    ("flags", "defaults", "cap"),
    [
        ("""--preferred-sampling-params '{"max_new_tokens": 9}'""", {"max_tokens": 9}, None),
        (
            """--override-generation-config '{"max_new_tokens": 9, "top_k": -1}'""",
            {"top_k": 0},
            9,
        ),
        ("--sampling-defaults openai", NEUTRAL, None),
        (
            "--override-generation-config.top_p 0.5 --generation-config vllm",
            NEUTRAL | {"top_p": 0.5},
            None,
        ),
        ("--generation-config FOLDER", NEUTRAL | {"temperature": 0.6}, 7),
    ],
)
def test_sampling_defaults(flags, defaults, cap, tmp_path):
    stated = {"temperature": 0.6, "max_new_tokens": 7, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    settings = read(f"M {flags}".replace("FOLDER", str(tmp_path))).settings
    assert settings.server_defaults.model_dump(exclude_defaults=True) == defaults
    assert settings.max_output_tokens == cap


def test_the_hubs_flags_become_its_variables(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    line = read("M --download-dir /models --hf-token hunter2")
    assert os.environ == {"HF_HUB_CACHE": "/models", "HF_TOKEN": "hunter2"}
    assert "hunter2" not in str(line)


@pytest.mark.parametrize(
    ("flags", "role"),
    [
        ("--disaggregation-mode prefill", "prefill"),
        ("--disaggregation-mode decode", "decode"),
        ("--disaggregation-mode null", None),
        (connector("NixlConnector", kv_role="kv_producer"), "prefill"),
        (connector("MooncakeConnector", kv_role="kv_consumer"), "decode"),
        (connector("NixlConnector", kv_role="kv_both"), None),
    ],
)
def test_half_a_deployment_is_one_worker(flags, role, monkeypatch):
    started = []
    monkeypatch.setattr("baton_cli.main.run_until_signalled", lambda name, *_: started.append(name))
    for command in ("serve", "gateway"):
        assert baton(command, "M", *shlex.split(flags)).status == 0
    assert started == [role or "baton", "gateway"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--dtype half", "--dtype half: Baton computes in bfloat16 or float32"),
        ("--kv-cache-dtype fp8_e5m2", "give auto or fp8_e4m3"),
        ("--kv-cache-dtype bf16 --dtype float32", "follows --dtype"),
        ("--load-format dummy", "--load-format dummy: Baton loads"),
        ("--max-model-len 1Ki", "a size ends in one of k, m"),
        ("--hf-overrides.index_topk 1024", "config.json"),
        ("--speculative-algorithm EAGLE3 --speculative-num-steps 3", "give EAGLE or NGRAM"),
        ("-sc.method eagle3", "and not eagle3"),
        ("-sc.method mtp -sc.rejection_sample_method synthetic", "only if it is right"),
        ("-sc.method mtp -sc.model other", "drop the draft model"),
        ("-sc {method:mtp}", "not JSON"),
        ("--speculative-accept-threshold-acc 0.5", "would have sampled it"),
        ("--attention_config.use_fp4_indexer_cache=True", "drop use_fp4_indexer_cache"),
        ("--structured-outputs-config.disable_any_whitespace true", "drop disable_any"),
        ("--reasoning-config.reasoning_end_str Done", "drop reasoning_end_str"),
        ("--override-generation-config.num_beams 4", "no default for num_beams"),
        ("--override-generation-config.top_p 7", "(from --override-generation-config): top_p"),
        ("--tokenizer other", "the model's folder"),
        ("--revision v2", "hf download M --revision v2"),
        ("--chat-template '{{ messages }}'", "save the template in a file"),
        ("--hicache-storage-backend mooncake", "give file"),
        (connector("LMCacheConnectorV1", kv_role="kv_both"), "--enable-hierarchical-cache"),
        ("--ssl-certfile cert.pem", "proxy"),
        ("""--allowed-methods '["GET"]'""", "proxy"),
        ("--tp 8 --dp 2 --attn-dp-size 4", "--decode-workers"),
        ("--dp 2 --disaggregation-mode decode", "start a worker for each copy"),
        ("-dp 3 -dpl 2", "must divide the replicas"),
        ("--headless", "node 0 serves the API"),
        ("--num-gpu-blocks-override 10", "add --block-size"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_advice(flags, advice):
    [problem] = problems(f"M {flags}")
    assert advice in problem


def test_a_role_that_contradicts_the_command_is_refused():
    [problem] = problems("M --disaggregation-mode prefill", "decode")
    assert "the command is baton decode" in problem


def test_a_format_is_accepted_only_if_it_is_the_checkpoints(fp8_v32, v32):
    assert given(f"{fp8_v32} --quantization fp8 --tokenizer-mode deepseek_v32") == {}
    assert given(f"{v32} -q int4") == {"quantization": "int4"}
    assert "the checkpoint is in fp8" in problems(f"{fp8_v32} -q awq_marlin")[0]
    assert "the checkpoint is not quantised" in problems(f"{v32} -q fp8")[0]
    assert "not the prompt format" in problems(f"{RECALL} --tokenizer-mode deepseek_v4")[0]


# For each line of recipes.txt on one node: the worker's role, DP and CP, and other settings.
RECIPES = [
    ("decode", 8, 1, {}),
    ("decode", 8, 1, {}),
    ("decode", 8, 1, {"draft_length": 3, "uses_draft_layer": True}),
    ("prefill", 8, 1, {"port": 8101, "mem_fraction_static": 0.9}),
    ("decode", 2, 4, {"max_running_requests": 32}),
    ("decode", 8, 1, {"cuda_graph_max_bs": 64, "context_length": 128_000}),
    ("decode", 1, 1, {"tool_call_parser": "deepseek_v32", "reasoning_parser": "deepseek_v3"}),
    ("decode", 8, 1, {}),
    ("decode", 1, 1, {"chunked_prefill_size": 32768, "disable_radix_cache": True, "page_size": 1}),
]


@pytest.mark.parametrize("number", range(len(RECIPES)))
def test_each_published_recipe_is_planned_on_its_eight_gpus(number, public_data):
    lines = (public_data / "recipes.txt").read_text().splitlines()
    text = [line for line in lines if not line.startswith("#")][number]
    model = public_data / "deepseek-v3.2"
    words = [model if word == "M" else word for word in shlex.split(text)]
    role, dp_size, cp_size, others = RECIPES[number]
    ran = baton("plan", *words, "--json")
    worker = ran.json[-1]["colocated"] or ran.json[-1]
    assert ran.status == 0 and worker["problem"] is None
    layout = [worker[key] for key in ("role", "workers", "ranks", "dp_size", "cp_size")]
    assert layout == [role, 1, 8, dp_size, cp_size]
    settings = read(shlex.join(map(str, words))).settings
    assert {name: getattr(settings, name) for name in others} == others
