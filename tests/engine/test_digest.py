"""The digest that keeps workers with different weights from sharing pages or replies."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from baton_engine.config.engine_config import EngineConfig
from baton_engine.weights import digest
from baton_engine.weights.sources import Checkpoint
from tests.support.checkpoints import RECALL, random_prompt
from tests.support.odd_checkpoints import edit_weights
from tests.support.oracle import oracle
from tests.support.waiting import eventually
from tests.support.workers import Worker, generation, settings_for, workers

RELEASED = Path(__file__).parents[1] / "data" / "fingerprints-0.1.0.json"


def digest_of(folder, role="decode", **flags):
    return Worker(settings_for(folder, **flags), role).engine.status().weights_digest


def edited(folder, target, name):
    """A copy with the last element of one tensor changed."""
    shutil.copytree(folder, target)
    edit_weights(target, lambda tensors: tensors[name].view(-1)[-1].add_(1))
    return target


@pytest.mark.parametrize(
    "name",
    [
        "model.embed_tokens.weight",
        "model.layers.2.mlp.experts.15.down_proj.weight",  # only the last rank reads it
        "model.layers.3.eh_proj.weight",  # no rank does
    ],
)
def test_the_last_element_of_any_tensor_counts(v32, name, tmp_path):
    other = edited(v32, tmp_path / "edited", name)
    assert digest_of(other, tp_size=2) != digest_of(v32, tp_size=2)
    assert Checkpoint(other).digest().sampled == Checkpoint(v32).digest().sampled


def test_neither_the_layout_nor_the_sharding_counts(fp8_v32, tmp_path):
    shutil.copy(fp8_v32 / "config.json", tmp_path)
    tensors = list(load_file(fp8_v32 / "model.safetensors").items())
    for shard in range(3):
        save_file(dict(tensors[shard::3]), tmp_path / f"model-{shard}.safetensors")
    assert {
        digest_of(fp8_v32),
        digest_of(fp8_v32, "prefill", tp_size=4, attn_cp_size=2, dtype="bfloat16"),
        digest_of(tmp_path, tp_size=2, speculative_algorithm="EAGLE"),
    } == {Checkpoint(fp8_v32).digest().whole}


def test_the_ranks_hash_each_byte_once_and_an_expert_where_it_is_loaded(v32, monkeypatch):
    shares, sizes = {}, []
    share, xxh3 = digest.Hashes.tensors_to_hash, digest.xxh3_128_hexdigest

    def noting_share(self, needed, world):
        shares[world.rank] = share(self, needed, world)
        return shares[world.rank]

    def noting_size(data):
        sizes.append(len(data) if isinstance(data, memoryview) else 0)
        return xxh3(data)

    monkeypatch.setattr(digest.Hashes, "tensors_to_hash", noting_share)
    monkeypatch.setattr(digest, "xxh3_128_hexdigest", noting_size)
    digest_of(v32, tp_size=4)
    stored = load_file(v32 / "model.safetensors")
    assert sum(sizes) == sum(tensor.nbytes for tensor in stored.values())
    assert Counter(name for own in shares.values() for name in own) == Counter(stored.keys())
    for expert in range(16):
        assert f"model.layers.1.mlp.experts.{expert}.up_proj.weight" in shares[expert // 4]


async def test_an_edited_checkpoint_is_refused_as_a_peer(v32, tmp_path, caplog):
    other = edited(v32, tmp_path / "edited", "model.layers.0.self_attn.o_proj.weight")
    prompt = random_prompt(30)
    async with workers(v32, prefill_flags={"model": other}) as pair:
        oracle(v32).check(prompt, await pair.generate(generation(prompt)))
        await eventually(lambda: "the weights' digest is " in caplog.text)
        assert pair.decode.status.kv_bytes_received == 0


async def test_a_decode_worker_that_sends_no_digest_is_accepted_as_a_peer(v32):
    async with workers(v32) as pair:
        pair.decode.engine.weights_digest = ""  # as in release 0.1.0
        await pair.generate(generation(random_prompt(30)))
        assert pair.decode.status.kv_bytes_received > 0


@pytest.mark.parametrize("case", json.loads(RELEASED.read_text()), ids=lambda case: case["name"])
def test_the_fingerprint_is_still_the_one_that_the_released_workers_compare(case, tmp_path):
    """The file holds what release 0.1.0 gave for each config and the recall model's weights."""
    (tmp_path / "config.json").write_text(json.dumps(case["config"]))
    config = EngineConfig.read(tmp_path, settings_for(tmp_path), "decode")
    assert config.fingerprint(Checkpoint(RECALL).digest()).entries == case["fingerprint"]
