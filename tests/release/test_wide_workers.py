"""The paths of large GPU deployments, on four ranks that are processes."""

from baton_core.network import LOOPBACK, free_port
from tests.mesh.test_deployments import EXACT, check_batch
from tests.support.mesh import Command, Gateway, serve

COLOCATED = [*EXACT, "--tp", 4, "--prefill-workers", 0, "--speculative-algorithm", "EAGLE"]


def test_row_parallel_layers(served_v32):
    with serve(served_v32, *COLOCATED, "--collectives", "fast") as mesh:
        check_batch(mesh, served_v32)
        assert not mesh.workers()[0]["batch_invariant"]


def test_redundant_experts_over_two_nodes(served_v32):
    port = free_port()
    flags = [served_v32, *COLOCATED, "--dp", 4, "--enable-dp-attention", "--port", port]
    flags += ["--nnodes", 2, "--dist-init-addr", f"{LOOPBACK}:{free_port()}"]
    flags += ["--ep-num-redundant-experts", 4]
    with Command("serve", *flags, "--node-rank", 1), Command("serve", *flags) as first:
        first.wait_for_log("baton: serving")
        check_batch(Gateway(port), served_v32)
