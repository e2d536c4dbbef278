"""Real agents, as their makers publish them, against the gateway with DeepSeek's own vocabulary.

Each runs with an empty home and environment, in a network namespace that has only loopback.
"""

import json
import os
import re
import shutil
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from baton_core.network import LOOPBACK
from tests.gateway.harness import dsml, gateway
from tests.gateway.open_responses import responses_written  # noqa: F401 (an autouse fixture)
from tests.gateway.prompting import with_real_tokenizer
from tests.release.agent_sandbox import CONTEXT, MODEL, PORT, Reader, Sandbox
from tests.release.environments import run
from tests.support.manual import ROOT, examples
from tests.support.programs import program

ADDRESS = f"http://{LOOPBACK}:{PORT}"
MANUAL = ROOT / "docs" / "agents.md"
OPENAI = {"OPENAI_BASE_URL": f"{ADDRESS}/v1", "OPENAI_API_KEY": "dummy"}
# These stop telemetry, updates and downloads.
QUIET_CODEX = ["-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false"]
QUIET_CLAUDE = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
QUIET_LITELLM = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


@pytest.fixture(scope="module")
def clients(request):
    """The folder that they are installed in. It is kept, since that takes minutes."""
    folder = request.config.cache.mkdir("agents")
    shutil.copytree(Path(__file__).parent / "agents", folder, dirs_exist_ok=True)
    if not (folder / "node").exists():
        prefix = ("--prefix", folder / "node", "--channel", "conda-forge")
        run(program("micromamba"), "create", "--quiet", "--yes", *prefix, "nodejs=22")
    path = f"{folder / 'node' / 'bin'}:{os.environ['PATH']}"
    run("npm", "install", "--ignore-scripts", cwd=folder, env=os.environ | {"PATH": path})
    run(sys.executable, "-m", "venv", folder / "python")
    install = [folder / "python/bin/python", "-m", "pip", "install", "--no-compile"]
    run(*install, "--requirement", folder / "requirements.txt")
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, public_data):
    return with_real_tokenizer(tmp_path_factory.mktemp("checkpoint"), public_data)


@pytest.fixture
async def model(checkpoint):
    worker = await Reader(Tokenizer.from_file(str(checkpoint / "tokenizer.json"))).start()
    yield worker
    await worker.stop()


@pytest.fixture
async def sandbox(tmp_path, clients, checkpoint, model):
    sandbox = Sandbox(tmp_path, clients)
    async with (
        gateway(model, model_path=str(checkpoint), served_model_name=MODEL) as http,
        await sandbox.forward(http.base_url.port),
    ):
        yield sandbox


async def check_loop_and_resume(model, start, resume):
    assert "Answer one." in await start("Question one")
    assert "Answer two." in await resume("Question two")
    history = model.prompts[-1]
    for expected in [
        *("Question one", "Step 0.", "Größe 41", "Step 1.", "[An image was left out"),
        *("Step 2.", "Owl 42", "Answer one.", "Question two"),
    ]:
        _, found, history = history.partition(expected)
        assert found, expected
    *loop, _ = model.prompts
    assert len(loop) == 4
    assert all(later.startswith(earlier) for earlier, later in pairwise(loop)), "a cache miss"


async def check_codex(sandbox, model, clients, config, **variables):
    (sandbox.home / ".codex").mkdir()
    (sandbox.home / ".codex" / "config.toml").write_text(config)
    codex = [clients / "node_modules/.bin/codex", "exec", "--strict-config", *QUIET_CODEX]
    start = partial(sandbox.run, *codex, **variables)
    await check_loop_and_resume(model, start, partial(start, "resume", "--last"))
    assert "Thought 2.</think>" in model.prompts[3]


async def test_codex(sandbox, model, clients):
    """Its default model calls tools from JavaScript."""

    def call_for(path):
        code = f"text((await tools.exec_command({{cmd: 'cat {path}'}})).output)"
        if path.endswith(".png"):
            code = f"image(await tools.view_image({{path: '{path}'}}))"
        return dsml(code, name="functions.exec", key="input")

    model.call_for = call_for
    config = f'openai_base_url = "{ADDRESS}/v1"'
    await check_codex(sandbox, model, clients, config, CODEX_API_KEY="dummy")
    assert sandbox.refusals == [b"426"] * 2  # one try at a WebSocket in each run


async def test_codex_as_the_manual_sets_it(sandbox, model, clients):
    def call_for(path):
        if path.endswith(".png"):
            return dsml(path, name="view_image")
        return dsml(f"cat {path}", name="exec_command", key="cmd")

    model.call_for = call_for
    [config] = examples(MANUAL, "toml")
    await check_codex(sandbox, model, clients, config, BATON_API_KEY="dummy")
    assert not sandbox.refusals


async def check_claude_code(sandbox, model, clients, **variables):
    """Returns its report on the last run."""
    model.call_for = lambda path: dsml(sandbox.work / path, name="Read", key="file_path")
    claude = ["node", clients / "node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs", "--print"]
    start = partial(sandbox.run, *claude, **QUIET_CLAUDE, **variables)
    await check_loop_and_resume(model, start, partial(start, "--continue"))
    assert "Thought 2.</think>" in model.prompts[3] and not sandbox.refusals
    return json.loads(await start("--continue", "--output-format=json", "Question two"))


async def test_claude_code(sandbox, model, clients):
    variables = {"ANTHROPIC_BASE_URL": ADDRESS, "ANTHROPIC_API_KEY": "dummy"}
    await check_claude_code(sandbox, model, clients, **variables)


async def test_claude_code_as_the_manual_sets_it(sandbox, model, clients):
    [script] = examples(MANUAL, "sh")
    variables = dict(re.findall(r"export (\w+)=(\S+)", script))
    report = await check_claude_code(sandbox, model, clients, **variables)
    assert report["modelUsage"][MODEL]["contextWindow"] == CONTEXT


async def test_the_vercel_ai_sdk(sandbox, model, clients):
    turn = partial(sandbox.run, "node", clients / "vercel_turn.mjs", **OPENAI)
    await check_loop_and_resume(model, turn, turn)
    assert not sandbox.refusals


async def test_the_agents_sdk(sandbox, model, clients):
    command = [clients / "python/bin/python", clients / "agents_sdk_turn.py"]
    turn = partial(sandbox.run, *command, **OPENAI, OPENAI_AGENTS_DISABLE_TRACING="1")
    await check_loop_and_resume(model, turn, turn)
    assert not sandbox.refusals


async def test_the_manuals_programs_get_a_reasoned_answer(sandbox, model, clients):
    model.files = []
    [javascript] = examples(MANUAL, "js")
    (clients / "manual.mjs").write_text(javascript)
    commands = [(clients / "python/bin/python", "-c", code) for code in examples(MANUAL, "python")]
    for command in (*commands, ("node", clients / "manual.mjs")):
        assert await sandbox.run(*command, **QUIET_LITELLM) == "Answer one.\n"
    assert [prompt.endswith("<think>") for prompt in model.prompts] == [True] * 3


async def test_litellm_knows_an_overflow_on_each_route(sandbox, clients):
    command = [clients / "python/bin/python", clients / "litellm_overflow.py"]
    printed = await sandbox.run(*command, **QUIET_LITELLM)
    routes = ["chat"] * 2 + ["messages"] * 2 + ["responses"] * 2  # whole and streamed
    assert printed.splitlines() == [f"{route} ContextWindowExceededError" for route in routes]
    assert sandbox.refusals == [b"400"] * 6
