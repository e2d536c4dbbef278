import tomllib

import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

from baton_cli.main import app
from baton_core.network import LOOPBACK, free_port
from baton_kernels.cpu import CpuOps
from baton_kernels.stacks import CHECKED, REFERENCE_TRITON
from tests.support.checkpoints import RECALL
from tests.support.manual import ROOT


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


@pytest.mark.parametrize(
    ("version", "verdict"), [("2.11.0+cu130", "ok"), ("2.14.1", "ok"), ("2.15.0", "warn")]
)
def test_an_unchecked_torch_is_a_warning_and_the_other_checks_still_run(
    version, verdict, monkeypatch
):
    monkeypatch.setattr("torch.__version__", version)
    monkeypatch.setattr("baton_kernels.selfcheck.disagreements", lambda ops: [])  # slow
    code, checks = doctor()
    assert code == 0 and checks["hand-off"].startswith("ok")
    assert checks["versions"].startswith(verdict) and version in checks["versions"]
    assert ("only with torch 2.11 to 2.14" in checks["versions"]) == (verdict == "warn")


def test_the_pins_are_the_checked_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (torch,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "torch")
    admitted = torch.specifier.filter(f"2.{minor}" for minor in range(30))
    assert tuple(admitted) == CHECKED["torch"]
    assert any(
        f"triton=={REFERENCE_TRITON};" in each for each in project["optional-dependencies"]["dev"]
    )
