"""The forms of a command line, its config file, the variables, and the help."""

import json
import re
import subprocess
import sys

import pytest

from baton_cli.flags import read_command_line
from baton_cli.flags.arguments import split_words
from baton_cli.flags.variables import variable_warnings
from baton_core import __version__
from baton_core.settings import Settings, flag
from tests.support.command_lines import given, problems, read
from tests.support.manual import ROOT, examples
from tests.support.served import baton

CONFIG = """\
# for the café
model: M
tensor_parallel_size: 2
served-model-name: [3.10, no]
api-key: 0123
enable-prefix-caching: false
enforce-eager: yes
enable-lora: false
chat-template:
speculative-config:
  method: mtp
  num_speculative_tokens: 2
default-chat-template-kwargs: {thinking: true, place: café}
"""


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "flags.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'flags.yaml'}"

    return write


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("--model M --tp=2 --mem-frac 0.5", {"tp_size": 2, "mem_fraction_static": 0.5}),
        ("M --tensor-parallel 2 --max_model_len=9", {"tp_size": 2, "context_length": 9}),
        (
            "M --max-running 3 --trust-remote",
            {"max_running_requests": 3, "trust_remote_code": True},
        ),
        ("--embedded M --tp 2 --tp 4", {"embedded": True, "tp_size": 4}),
        ("M --embedded --no-embedded --pp-size 2 --pp-size 1", {}),
        ("M --chunked-prefill-size -1 --numa-node -1 0", {"chunked_prefill_size": -1}),
        ("--api-key -k_e.y= M", {"api_key": "-k_e.y="}),
        ("--api-key 'a b' --model M", {"api_key": "a b"}),
        ("--model M --api-key a M", {"api_key": "a"}),
        ("--model M --mesh-secret a M", {"mesh_secret": "a"}),
        ("--served-model-name a M", {"served_model_name": "a"}),
        ("--allowed-origins '*' M", {"allowed_origins": "*"}),
        ("M --default-thinking", {"default_thinking": True}),
        ("--default-thinking false M", {"default_thinking": False}),
        ("--port 1 -- M", {"port": 1}),
    ],
)
def test_forms(text, settings):
    assert given(text) == settings and read(text).settings.model_path == "M"


def test_all_problems_are_reported_together():
    found = problems(
        "M --page-sise 3 --pp-size 2 --port http --gpu-memory-utilization 2 --nnodes 2 "
        "--speculative-eagle-topk 4 --reasoning-parser r2 --chat-template missing.jinja --host"
    )
    expected = [
        "--page-sise is not a flag of Baton, SGLang or vLLM; did you mean --page-size?",
        "--host needs a value",
        "--pp-size 2: there is no pipeline parallelism",
        "--port http: Input should be a valid integer",
        "--mem-fraction-static 2 (from --gpu-memory-utilization): Input should be less",
        "--speculative-eagle-topk must be 1",
        "--nnodes above 1 needs --dist-init-addr",
        "--reasoning-parser r2: choose from",
        "--chat-template: missing.jinja cannot be read",
    ]
    assert [text[: len(start)] for text, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("--tp 2", "no model was given"),
        ("A B", "the model is given twice: A and B"),
        ("A --model-path B", "the model is given twice: A and B"),
        ("M --api-key --port 1", "--api-key needs a value"),
        ("M --max 3", "write it in full"),
        ("M --embedded=maybe", "true or false"),
    ],
)
def test_a_malformed_line_is_explained(text, problem):
    [found] = problems(text)
    assert problem in found


@pytest.mark.parametrize(
    "flags",
    [
        "--apikey hunter2",
        "--apikey=hunter2",
        "'--api-key hunter2'",
        "--api-key hunter2é",
        "--admin-api-key a hunter2",
        "--ssl-keyfile-password hunter2",
        "--watermark-config.key hunter2",
        """--hicache-storage-backend-extra-config '{"password": hunter2}'""",
    ],
)
def test_no_problem_quotes_a_secret(flags):
    for model in ("M", "--model M"):
        [problem] = problems(f"{model} {flags}")
        assert "hunter2" not in problem


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text, "utf-8"),
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace("\n", "\r\n"), "utf-16"),
        (lambda text: text, "cp1252"),
        (lambda text: f"---\n{text}---\n", "utf-8"),
        (lambda text: re.sub(r"^(?=[a-z])", "--", text, flags=re.M), "utf-8"),
    ],
)
def test_a_config_file_as_people_save_it(config, change, encoding):
    settings = read(config(change(CONFIG), encoding)).settings
    assert (settings.model_path, settings.tp_size, settings.draft_length) == ("M", 2, 2)
    assert (settings.model_name, list(settings.aliases), settings.api_key) == (
        "3.10",
        ["no"],
        "0123",
    )
    assert settings.disable_radix_cache and settings.disable_cuda_graph
    assert settings.chat_template is None
    assert json.loads(settings.default_chat_template_kwargs) == {"thinking": True, "place": "café"}


def test_flags_override_the_file_and_the_file_overrides_variables(config, monkeypatch):
    monkeypatch.setenv("BATON_PAGE_SIZE", "8")
    monkeypatch.setenv("BATON_PORT", "1")
    file = config("model: A\nblock-size: 32\nmax-model-len: 9\nenforce-eager: true\npp-size: 2\n")
    settings = read(f"--context-length 5 --no-enforce-eager --pp-size 1 {file} B").settings
    assert (settings.model_path, settings.context_length) == ("B", 5)
    assert (settings.page_size, settings.port, settings.disable_cuda_graph) == (32, 1, False)


def test_the_manuals_config_file(config):
    [text] = examples(ROOT / "docs" / "settings.md", "yaml")
    settings = read(config(text)).settings
    assert settings.layout("decode").dp_size == 8 and settings.server_defaults.temperature == 0.6


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("port: 1\npage-sise: 3", "line 2: --page-sise is not a flag"),
        ("port: 1\npp-size: 2", "line 2: --pp-size 2: there is no pipeline"),
        ("port: [1, 2]", "line 1: --port takes one value"),
        ("config: other.yaml", "cannot name another"),
        ("--api-key hunter2", "must have a line for each flag"),
        ("port: 1\n\tapi-key: hunter2", "line 2, is not valid YAML: it has a tab"),
        ("api-key: *hunter2", "in quotes"),
        ("api-key: a: hunter2", "line 1, is not valid YAML"),
        ("request-defaults: {a: !!python/name:os.getcwd ''}", "line 1, is not valid YAML"),
    ],
)
def test_a_bad_config_file_is_explained(config, text, problem):
    [found] = problems(f"M {config(text)}")
    assert problem in found and "flags.yaml" in found and "hunter2" not in found


def test_an_empty_or_missing_config_file(config):
    assert given(f"M {config('# nothing yet')}") == {}
    assert problems("M --config missing.yaml") == [
        "--config missing.yaml cannot be read: No such file or directory"
    ]


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("BATON_APIKEY", "did you mean BATON_API_KEY?"),
        ("BATON_MODEL", "did you mean BATON_MODEL_PATH?"),
        ("BATON_TENSOR_PARALLEL_SIZE", "did you mean BATON_TP_SIZE?"),
        ("BATON_MAX_MODEL_LEN", "--max-model-len can be given only as a flag"),
        ("BATON_GRCP_PORT", "did you mean BATON_GRPC_PORT?"),
    ],
)
def test_a_misspelt_variable_gets_a_warning(variable, hint):
    ran = baton("serve", "--help", env={variable: "hunter2"})
    assert ran.err == f"baton: warning: {variable} is not a setting, and has no effect; {hint}\n"


def test_kubernetes_service_links_get_no_warning():
    names = ["SERVICE_HOST", "GATEWAY_SERVICE_PORT", "GATEWAY_SERVICE_PORT_HTTP", "GATEWAY_PORT"]
    names += [f"GATEWAY_PORT_8000_TCP{end}" for end in ("", "_PROTO", "_PORT", "_ADDR")]
    assert variable_warnings({f"BATON_{name}": "tcp://10.0.0.1:8000" for name in names}) == []


def test_every_variable_that_the_project_uses_gets_no_warning():
    folders = ("cli", "kernels", "services", "shared", "tools")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    used = {name for path in sources for name in re.findall(r'"(BATON_\w+)"', path.read_text())}
    assert "BATON_LAST_WORDS_FD" in used
    assert variable_warnings(dict.fromkeys([*used, "BATON_TEST_DATA", "baton_port"], "1")) == []


def test_the_help_has_every_setting_under_its_topic():
    text = baton("serve", "--help").out
    for section in Settings.__bases__:
        title = section.__name__.removesuffix("Settings")
        part = text.partition(f"\n{title}:\n")[2].partition("\n\n")[0]
        assert re.findall(r"^  (--[\w-]+)", part, re.M) == list(map(flag, section.model_fields))


def test_the_version():
    assert baton("--version").out == f"baton {__version__}\n"


def test_the_gateways_command_needs_no_torch_and_prints_a_line_for_each_problem(fp8_v32):
    program = "import sys; sys.modules['torch'] = None; from baton_cli.main import main; main()"
    flags = [fp8_v32, "-q", "awq", "-pp", "2", "--tool-call-parser", "x"]
    ran = subprocess.run(
        [sys.executable, "-c", program, "gateway", *flags], capture_output=True, text=True
    )
    named = re.findall(r"^baton: error: ([\w-]+)", ran.stderr, re.M)
    assert (ran.returncode, named) == (1, ["-pp", "-q", "--tool-call-parser"]), ran.stderr


def test_a_peers_key_in_a_variable_still_guards_the_server(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "root")

    def read(*words):
        return read_command_line("doctor", split_words(words))

    line = read()
    assert (line.settings.api_key, line.settings.admin_api_key) == ("theirs", "root")
    assert "theirs" not in str(line.notices)
    assert read("--api-key", "ours").settings.api_key == "ours"
