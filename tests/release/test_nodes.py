"""`baton serve` on several nodes, which are launchers on loopback or on hosts of their own."""

from contextlib import ExitStack

import psutil

from baton_core.network import LOOPBACK, free_port
from tests.support.checkpoints import RECALL, random_prompt
from tests.support.hosts import Network
from tests.support.mesh import Command, Gateway
from tests.support.oracle import oracle
from tests.support.waiting import wait_for


def check_hand_off(mesh, length):
    before = mesh.total("kv_bytes_received")
    mesh.complete(random_prompt(length))
    wait_for(lambda: mesh.total("kv_bytes_received") > before)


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


def test_each_worker_spans_two_of_four_nodes():
    port = free_port()
    flags = [RECALL, "--tp", 2, "--port", port, "--cpu-threads", 1]
    flags += ["--nnodes", 4, "--dist-init-addr", f"{LOOPBACK}:{free_port()}"]
    with ExitStack() as stack:
        nodes = [stack.enter_context(Command("serve", *flags, "--node-rank", n)) for n in range(4)]
        nodes[0].wait_for_log("baton: serving")
        mesh = Gateway(port)
        assert [worker["ranks"] for worker in mesh.workers()] == [2, 2]
        check_hand_off(mesh, 300)
        nodes[3].process.terminate()
        nodes[2].wait_for_log("prefill: draining")


def test_a_node_comes_back_at_another_address():
    with Network() as network:
        front, old, new = map(network.host, ("front", "old", "new"))
        flags = [RECALL, "--nnodes", 2, "--dist-init-addr", f"{front.address}:5000"]

        def start(host, node):
            with host.entered():
                return network.enter_context(Command("serve", *flags, "--node-rank", node))

        first = start(front, 0)
        second = start(old, 1)
        first.wait_for_log("baton: serving")
        network.enter_context(front.entered())
        mesh = Gateway(8000)
        check_hand_off(mesh, 300)
        second.process.terminate()
        assert second.process.wait(20) == 0
        start(new, 1)
        wait_for(lambda: new.address in str(mesh.workers("prefill")), 120)
        wait_for(lambda: len(mesh.workers()) == 2)
        check_hand_off(mesh, 301)
        assert first.log.count("restarting the") == 1
