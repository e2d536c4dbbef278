"""Reading weights on several threads, against the safetensors library's own reading."""

import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_core.errors import StartupError
from baton_engine.config.memory import GIB
from baton_engine.ranks import progress
from baton_engine.ranks.loading import open_checkpoint, preflight
from baton_engine.weights import reading
from baton_engine.weights.reading import Extent, Reader
from baton_engine.weights.sources import Checkpoint
from tests.support.threads import ThreadGroups
from tests.support.waiting import wait_for
from tests.support.workers import settings_for

NAMES = ["c", "a", "b", "a"]
SHAPE = (37, 3, 11)


def write_weights(folder, dtype=torch.bfloat16):
    (folder / "config.json").write_text("{}")
    save_file({name: torch.randn(SHAPE).to(dtype) for name in "ab"}, folder / "1.safetensors")
    save_file({"c": torch.randn(SHAPE).to(dtype)}, folder / "2.safetensors", {"format": "pt"})
    return load_file(folder / "1.safetensors") | load_file(folder / "2.safetensors")


@pytest.mark.parametrize("rows", [range(37), range(5, 30), range(37, 37)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_a_stack_holds_the_stored_rows(dtype, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 101)
    stored = write_weights(tmp_path, dtype)
    stack = Checkpoint(tmp_path).read(NAMES, SHAPE, rows)
    expected = torch.stack([stored[name].float()[rows.start : rows.stop] for name in NAMES])
    assert stack.dtype == dtype and torch.equal(stack.float(), expected)


def test_for_a_gpu_the_bytes_go_straight_into_pinned_memory(tmp_path, monkeypatch):
    stored = write_weights(tmp_path)
    empty = torch.empty
    pinned = []

    def recording(*args, pin_memory, **options):
        """torch's CPU build cannot pin."""
        tensor = empty(*args, **options)
        pinned.extend([tensor] * pin_memory)
        return tensor

    checkpoint = Checkpoint(tmp_path, Reader(pins=True))
    monkeypatch.setattr(torch, "empty", recording)
    weight = checkpoint.read(["b"], SHAPE, range(2, 9))
    assert len(pinned) == 1 and weight is pinned[0] and torch.equal(weight[0], stored["b"][2:9])


@pytest.mark.parametrize(
    ("extra", "threads"),
    [
        ('{"enable_multithread_load": "true","num_threads": 3}', 3),
        ('{"enable_multithread_load": false, "other": 1}', 1),
        (None, 8),
    ],
)
def test_as_many_threads_read_at_once_as_were_asked_for(extra, threads, v32, monkeypatch):
    config, _ = preflight(settings_for(v32, model_loader_extra_config=extra), "decode")
    checkpoint = open_checkpoint(config)
    name = "model.embed_tokens.weight"
    size = checkpoint.files.extent(name).size
    all_reading = threading.Barrier(threads, timeout=30)
    readers = set()

    def read_into(extent, out):
        readers.add(threading.get_ident())
        all_reading.wait()

    monkeypatch.setattr(reading, "_PIECE_BYTES", size)
    monkeypatch.setattr(Extent, "read_into", read_into)
    shape = (config.model.vocab_size, config.model.hidden_size)
    checkpoint.read([name] * 24, shape, range(shape[0]))
    assert len(readers) == threads


@pytest.mark.parametrize(("extra", "cause"), [("{", "JSON"), ('{"num_threads": 0}', "num_threads")])
def test_a_wrong_loader_config_is_refused_before_loading(extra, cause, v32):
    with pytest.raises(StartupError, match=f"--model-loader-extra-config: .*{cause}"):
        preflight(settings_for(v32, model_loader_extra_config=extra), "decode")


def test_a_file_that_is_replaced_while_loading_is_named(tmp_path):
    write_weights(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    save_file({"c": torch.zeros(SHAPE, dtype=torch.bfloat16)}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "2.safetensors")
    with pytest.raises(StartupError, match=r"2\.safetensors changed while it was loading"):
        checkpoint.read(NAMES, SHAPE, range(37))


def test_progress_counts_every_rank_and_goes_on_after_the_first_has_finished(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS", 0.01)
    caplog.set_level(logging.INFO)
    groups = ThreadGroups()

    def load(rank):
        with progress.loading_progress(4 * GIB, groups.connect(rank)(range(2))) as advance:
            advance(GIB)
            if rank == 1:
                wait_for(lambda: "loaded 5.0 of 8.0 GiB" in caplog.text)
            advance(3 * GIB)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(load, range(2)))
    assert "the slowest of 2 ranks, 1, has 25%" in caplog.text
    assert re.fullmatch(r"loaded 8.0 of 8.0 GiB of weights at [\d.]+ GiB/s", caplog.messages[-1])
