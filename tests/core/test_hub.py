"""The hub's own client, against a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton_core.network import LOOPBACK
from tests.support.served import in_background

COMMIT = "a" * 40
ADVICE = "Visit https://hub.example/team/gated to ask for access."
INDEX = {"weight_map": {"a": "model-1.safetensors", "b": "mtp.safetensors"}}
FILES = {
    "config.json": "{}",
    "added_tokens.json": "{ }",
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    "hf_quant_config.json": "{  }",
    "model.safetensors.index.json": json.dumps(INDEX),
    "model-1.safetensors": "one",
    "mtp.safetensors": "two",
    "consolidated.safetensors": "unwanted",
    "modeling.py": "unwanted code",
}
LOCATE = """
import sys
from baton_core.checkpoint import locate
from baton_core.errors import StartupError
try:
    print(locate(sys.argv[1], weights=True))
except StartupError as error:
    sys.exit(str(error))
"""


def oid(name):
    return hashlib.sha1(FILES[name].encode()).hexdigest()


async def answer(request):
    if "/tree/" in request.path:
        entries = [{"path": name, "size": len(FILES[name]), "oid": oid(name)} for name in FILES]
        return web.json_response([entry | {"type": "file"} for entry in entries])
    if request.path.startswith("/api/"):
        siblings = [{"rfilename": name} for name in FILES]
        return web.json_response({"id": "team/model", "sha": COMMIT, "siblings": siblings})
    if "gated" in request.path:
        headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": ADVICE}
        return web.Response(status=403, headers=headers)
    name = request.path.partition(f"/{COMMIT}/")[2]
    return web.Response(text=FILES[name], headers={"ETag": oid(name), "X-Repo-Commit": COMMIT})


@pytest.fixture
def locate(tmp_path):
    def run(model, **variables):
        command = [sys.executable, "-c", LOCATE, model]
        return subprocess.run(command, env=env | variables, capture_output=True, text=True)

    (app := web.Application()).router.add_get("/{path:.*}", answer)
    with in_background(TestServer(app, host=LOOPBACK)) as hub:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://{LOOPBACK}:{hub.port}", "HF_HOME": str(tmp_path)}
        yield run


def test_a_gated_repositorys_error_keeps_the_hubs_advice(locate):
    last_line = locate("team/gated").stderr.splitlines()[-1]
    assert last_line.startswith("team/gated is not a folder") and ADVICE in last_line


def test_all_that_is_read_is_fetched_and_an_older_cache_serves_offline(locate, tmp_path):
    folder = tmp_path / "hub" / "models--team--model" / "snapshots" / COMMIT
    assert locate("team/model").stdout.strip() == str(folder)
    fetched = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert fetched == {name for name, content in FILES.items() if "unwanted" not in content}

    (folder / "added_tokens.json").unlink()  # which release 0.1.0 did not fetch
    assert locate("team/model", HF_HUB_OFFLINE="1").stdout.strip() == str(folder)
