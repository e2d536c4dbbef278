import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from baton_core.network import LOOPBACK, free_port
from baton_kernels.cpu import CpuOps
from tests.support.checkpoints import RECALL


def doctor(*arguments):
    """The exit code, and each check's lines by its name."""
    result = CliRunner().invoke(app, ["doctor", "--device=cpu", *map(str, arguments)])
    checks = result.stdout.replace("\n ", " ").splitlines()
    return result.exit_code, {line.split()[1]: line for line in checks}


def test_a_sound_installation_passes(nats_url, redis_url):
    code, checks = doctor(RECALL, "--nats-url", nats_url, "--redis-url", redis_url)
    assert code == 0, checks
    assert list(checks) == ["versions", "devices", "model", "kernels", "NATS", "Redis", "hand-off"]
    assert "GB/s" in checks["hand-off"] and "fits" in checks["model"]


@pytest.mark.slow
def test_each_failure_is_named_and_says_what_to_do(monkeypatch):
    swiglu = CpuOps.swiglu
    monkeypatch.setattr(CpuOps, "swiglu", lambda ops, x, gate, up: swiglu(ops, x, up, gate))
    nowhere = f"{LOOPBACK}:{free_port()}"
    brokers = "--nats-url", f"nats://{nowhere}", "--redis-url", f"redis://{nowhere}"
    code, checks = doctor(RECALL, "--tp", 3, *brokers)
    failed = {name: line for name, line in checks.items() if line.startswith("FAIL")}
    assert code == 1 and list(failed) == ["model", "kernels", "NATS", "Redis"]
    assert all("→" in line for line in failed.values())
    assert "SwiGLU" in failed["kernels"] and "attention" not in failed["kernels"]
