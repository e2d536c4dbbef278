"""`baton serve` on two nodes, which are two launchers on loopback."""

import psutil
import pytest

from baton_core.network import LOOPBACK, free_port
from tests.support.checkpoints import random_prompt
from tests.support.mesh import Command, Gateway
from tests.support.oracle import oracle
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_each_role_gets_a_node(served_v32):
    port = free_port()
    flags = [served_v32, "--dtype", "float32", "--port", port, "--mesh-secret", "hush"]
    flags += ["--nnodes", 2, "--dist-init-addr", f"{LOOPBACK}:{free_port()}"]
    with Command("serve", *flags, "--node-rank", 1) as second, Command("serve", *flags) as first:
        first.wait_for_log("baton: serving")
        mesh = Gateway(port)
        launchers = {each["role"]: psutil.Process(each["pid"]).ppid() for each in mesh.workers()}
        assert launchers == {"decode": first.process.pid, "prefill": second.process.pid}
        prompt = random_prompt(300)
        oracle(served_v32).check(prompt, mesh.score(prompt))
        wait_for(lambda: mesh.total("kv_bytes_received"))

        second.process.terminate()
        assert second.process.wait(20) == 0 and "prefill: draining" in second.log
        assert mesh.complete(random_prompt(301))["usage"]["completion_tokens"] > 0
