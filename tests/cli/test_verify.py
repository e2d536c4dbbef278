"""`baton verify` on sound meshes, and on the same meshes with a fault planted."""

import json
import shutil
from contextlib import nullcontext
from itertools import takewhile
from unittest.mock import patch

import pytest
import torch

from baton_cli.client.reply import Position
from baton_cli.verify.suite import CHECKS
from baton_cli.verify.traces import output_gap
from tests.cli import faults
from tests.cli.foreign import error
from tests.support.checkpoints import RECALL, write_v32
from tests.support.served import baton, served
from tests.support.tiers import HOST, disk
from tools.random_checkpoint import COMMON

YARN = COMMON["rope_scaling"]
TRAINED = {
    "dtype": "bfloat16",
    "kv_cache_dtype": "fp8_e4m3",
    "speculative_algorithm": "EAGLE",
    "prefill_flags": {"tp_size": 2, "attn_cp_size": 2},
    "page_size": 16,
    "chunked_prefill_size": 128,
    "max_total_tokens": 8192,
}


@pytest.fixture
def trained():
    with served(RECALL, **TRAINED) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """Unlike the trained model, it has the negative router scores that a mask of 0 beats."""
    folder = write_v32(tmp_path_factory.mktemp("untrained"), vocab_size=1072, eos_token_id=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(RECALL / name, folder)
    return folder


def verify(mesh, *flags, only=None):
    """With `only`, the mesh's own checks are just those, to save time."""
    checks = patch.dict(CHECKS, {name: CHECKS[name] for name in only or ()}, clear=True)
    with nullcontext() if only is None else checks:
        return baton("verify", "--url", mesh.url, "--seed", 0, *flags)


def statuses(ran):
    return {finding["check"]: finding["status"] for finding in ran.json["findings"]}


def blamed(ran):
    assert (ran.status, ran.json["passed"]) == (1, False)
    return {each["check"]: each["part"] for each in ran.json["findings"] if each["part"]}


def test_the_trained_model_passes_with_cp_mtp_fp8_and_both_tiers(tmp_path):
    with served(RECALL, **TRAINED | disk(tmp_path)) as mesh:
        ran = verify(mesh, "--json")
    assert ran.status == 0 and statuses(ran) == dict.fromkeys(CHECKS, "ok")
    found = {finding["check"]: finding for finding in ran.json["findings"]}
    assert found["speculation"]["figures"]["acceptance_length"] > 2
    assert {"15", "18", "31", "34"} < found["hand-off"]["gaps"].keys()  # a page, and index_topk
    figures = found["cache tiers"]["figures"]
    assert figures["disk_acceptance"] == figures["disk_cold_acceptance"] > 1
    [unchecked] = ran.json["not_checked"]
    assert "--reference" in unchecked


@pytest.mark.parametrize(
    ("name", "part"),
    [("indexer", "the pages that a cache tier restores"), ("layers.2.", "the draft layer's cache")],
)
def test_a_buffer_that_a_tier_does_not_restore_is_named(name, part):
    with served(RECALL, prefill_workers=0, **TRAINED | HOST) as mesh, faults.not_handed_over(name):
        ran = verify(mesh, "--json", only=["cache tiers"])
    assert part in blamed(ran)["cache tiers"]


@pytest.mark.parametrize(
    ("fault", "check", "part"),
    [
        (faults.not_handed_over("indexer"), "hand-off", "the index keys in the hand-off"),
        (faults.not_handed_over("latents"), "hand-off", "the pages in the hand-off"),
        (faults.pages_listed_after_reuse(), "prefix cache", "a page is stale"),
        (faults.wrong_positions(rank=1), "prefill worker", "its rank 1: check their positions"),
        (faults.not_handed_over("layers.2."), "draft cache", "the draft layer's cache"),
        (faults.no_blank_lines(), "prompt format", "loses 8 blank line(s)"),
    ],
    ids=["index keys", "latents", "stale page", "positions", "draft cache", "blank lines"],
)
def test_a_fault_is_named_and_no_earlier_check_fails(trained, fault, check, part):
    earlier = [name for name in takewhile(check.__ne__, CHECKS) if name != "draft cache"]
    with fault:
        parts = blamed(verify(trained, "--json", "--max-length", 49, only=[*earlier, check]))
    assert list(parts) == [check] and part in parts[check]


def test_a_page_that_is_reused_behind_another_beginning_is_caught(trained):
    with faults.pages_keyed_by_their_own_tokens():
        ran = verify(trained, only=["prefix cache"])
    assert ran.status == 1 and "differ for a shared beginning, but not" in ran.out
    assert "At fault: the prefix cache: a page is stale.\n--seed 0 repeats" in ran.out


def test_rounding_like_a_gpus_is_no_fault_and_hides_none():
    torch.manual_seed(0)
    with served(RECALL, ops=faults.Jittery(torch.bfloat16), **TRAINED) as mesh:
        sound = verify(mesh, "--json", "--max-length", 96)
        with faults.wrong_positions(rank=1):
            faulty = verify(mesh, "--json", "--max-length", 49, only=["prefill worker"])
    assert sound.status == 0 and max(sound.json["findings"][1]["gaps"].values()) > 0.01
    assert "context parallelism" in blamed(faulty)["prefill worker"]


def test_only_an_outside_baseline_sees_a_router_that_masks_with_zero(untrained, tmp_path):
    recording = tmp_path / "trusted.json"
    flags = {"prefill_workers": 0, "max_total_tokens": 1024}
    with served(untrained, **flags) as trusted:
        sound = verify(trusted, "--json", "--reference", untrained, "--record", recording)
        assert sound.status == 0 and statuses(sound)["reference scores"] == "ok"
        again = verify(trusted, "--json", "--against", recording, only=[])
        assert statuses(again) == {"trusted prompts": "ok", "trusted scores": "ok"}

        with served(untrained, ops=faults.MaskingWithZero(torch.float32), **flags) as faulty:
            baselines = ["--json", "--reference", untrained, "--against", recording]
            parts = blamed(verify(faulty, *baselines, "--max-length", 26, only=["decoding"]))
            live = verify(faulty, "--json", "--against", trusted.url, "--max-length", 16, only=[])
    assert list(parts) == ["trusted scores", "reference scores"]
    assert "the router, which masks the groups that it drops with 0" in parts["reference scores"]
    assert list(blamed(live)) == ["trusted scores"]


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"index_topk": 1000}, "attention, which stays dense"),
        (
            {"rope_scaling": YARN | {"mscale": 0, "mscale_all_dim": 0, "attention_factor": 1}},
            "YaRN",
        ),
        ({"routed_scaling_factor": 1}, "the model's weights or code"),
    ],
)
def test_the_reference_names_a_mistake_only_if_it_knows_it(untrained, tmp_path, change, part):
    config = shutil.copytree(untrained, tmp_path / "misread") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with served(config.parent, prefill_workers=0) as mesh:
        ran = verify(mesh, "--json", "--reference", untrained, "--max-length", 49, only=[])
    assert part in blamed(ran)["reference scores"]


def test_what_could_not_be_checked_is_said(untrained):
    with served(untrained, prefill_workers=0, disable_radix_cache=True) as mesh:
        ran = verify(mesh, "--max-length", 16)
    assert ran.status == 0 and ran.out.endswith("No fault was found.\n")
    assert (
        "prefill worker, hand-off, chunks, speculation, draft cache, prefix cache and cache tiers."
        in ran.out
    )
    assert "prompts past index_topk (24); raise --max-length" in ran.out


def test_a_bare_server_is_checked_as_far_as_it_allows(foreign):
    found = statuses(verify(foreign, "--json"))
    assert found == dict.fromkeys(CHECKS, "skip") | {"streaming": "ok"}
    foreign.say = lambda body: "It is 7." if body.get("stream") else "It is 8."
    assert list(blamed(verify(foreign, "--json"))) == ["streaming"]


def test_a_failed_request_is_a_fault_and_a_full_queue_is_not(foreign):
    foreign.say = lambda body: error(500, "No.") if "messages" in body else "Hi"
    assert "failed a request" in blamed(verify(foreign, "--json"))["streaming"]
    foreign.say = lambda body: error(429, "", **{"Retry-After": "0"}) if "messages" in body else ""
    ran = verify(foreign)
    assert ran.status == 1 and ran.out.endswith("Nothing could be checked.\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "baton-bench"}', "was not written by baton verify --record"),
        ('{"format": "baton-verify-recording", "version": 2}', "has version 2"),
        ('{"format": "baton-verify-recording", "version": 1}', "is damaged: model"),
        ('{\n"format', "line 2: not JSON"),
    ],
)
def test_a_bad_recording_is_refused(foreign, tmp_path, content, message):
    (path := tmp_path / "trusted.json").write_text(content)
    ran = verify(foreign, "--against", path)
    assert ran.status == 1 and message in ran.err


def test_diverging_at_a_near_tie_is_no_gap_and_diverging_elsewhere_is():
    def gap(margin):
        here = [Position("a", {"a": -1, "b": -1 - margin}), Position("c", {"c": 0})]
        there = [Position("b", {"b": -1, "a": -1 - margin}), Position("d", {"d": -9})]
        return output_gap(here, there).size

    assert (gap(0.001), gap(3)) == pytest.approx((0.001, 3))
