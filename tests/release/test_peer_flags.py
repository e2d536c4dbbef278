"""The peers' flags as their wheels declare them, and their command lines on real processes."""

import os
from pathlib import Path

import pytest

from baton_core.network import LOOPBACK, free_port
from tests.release.environments import check_answers, wait_until_healthy
from tests.release.peer_wheels import LISTS, RELEASES, declared, default_of, download, listing
from tests.support.checkpoints import RECALL
from tests.support.command_lines import read
from tests.support.mesh import Command, Gateway, serve


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """BATON_TEST_WHEELS may name a folder that keeps them between runs."""
    return Path(os.environ.get("BATON_TEST_WHEELS") or tmp_path_factory.mktemp("wheels"))


@pytest.mark.parametrize("release", RELEASES)
def test_the_lists_are_those_of_the_wheels(release, wheels):
    assert (LISTS / f"{release}.txt").read_text() == listing(release, wheels)


@pytest.mark.parametrize("release", RELEASES[1:])  # 0.5.6 declares its defaults apart
def test_a_flag_passes_at_its_default(release, wheels, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    with download(release, wheels) as wheel:
        defaults = {flag.names[0]: default_of(flag) for flag in declared(release, wheel)}
    words = [f"'{name}={value}'" for name, value in defaults.items() if value is not None]
    assert len(words) > 150
    assert read(" ".join(words) if "--model" in defaults else " ".join(["M", *words])).notices


def test_a_vllm_line_serves():
    flags = "-dp 2 -ep --max-model-len 2K --max-num-seqs 3 --block-size 1 --disable-log-requests"
    with serve(RECALL, *flags.split(), "--served-model-name", "a", "--prefill-workers", 0) as mesh:
        [model] = mesh.http.get("/v1/models").json()["data"]
        [worker] = mesh.workers()
        assert (model["id"], model["max_model_len"]) == ("a", 2048)
        assert (worker["ranks"], worker["dp_size"], worker["page_size"]) == (2, 2, 1)
        assert mesh.complete("a prompt")["usage"]["completion_tokens"] > 0
        assert mesh.command.log.count("-ep has no effect") == 1


def test_sglangs_two_halves_hand_off_behind_a_gateway():
    prefill, decode, port = free_port(), free_port(), free_port()
    shared = ["--model-path", RECALL, "--disaggregation-transfer-backend", "nixl"]
    shared += ["--dist-init-addr", f"{LOOPBACK}:{free_port()}", "--mem-frac", 0.3]
    addresses = f"{LOOPBACK}:{prefill},{LOOPBACK}:{decode}"
    with (
        Command("serve", *shared, "--disaggregation-mode", "prefill", "--port", prefill) as first,
        Command("serve", *shared, "--disaggregation-mode", "decode", "--port", decode) as second,
        Command(
            "gateway", RECALL, "--worker-addresses", addresses, "--await-workers=2", "--port", port
        ),
    ):
        wait_until_healthy(gateway := Gateway(port), first.process, second.process)
        check_answers(gateway)
