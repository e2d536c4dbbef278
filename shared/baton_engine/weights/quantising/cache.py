"""Quantised matrices on disk, so that only the first start pays for rounding them.

A file is named after all that decides its contents, so any number of checkpoints, layouts and
processes can share a folder. One that cannot be used is simply made again.
"""

import logging
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_hexdigest

from baton_core.folders import cache_folder

log = logging.getLogger(__name__)

# Raise it when a file's layout changes, or the codes that a recipe gives.
VERSION = 1


class QuantisedCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / f"v{VERSION}"
        self._is_writable = True

    def get(self, key: str) -> dict[str, Tensor] | None:
        with suppress(OSError, SafetensorError), safe_open(self._path(key), "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if file.metadata() == _metadata(key, tensors):
                return tensors
        return None

    def put(self, key: str, tensors: dict[str, Tensor]) -> None:
        if not self._is_writable:
            return
        partial = self._folder / f"{uuid4().hex}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, partial, _metadata(key, tensors))
            partial.replace(self._path(key))
        except (OSError, SafetensorError) as error:
            self._is_writable = False
            log.warning(
                "quantised weights cannot be kept in %s, so the next start makes them again; "
                "set --quantization-cache-dir: %s",
                self._folder,
                error,
            )
            with suppress(OSError):
                partial.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{xxh3_128_hexdigest(key.encode())}.safetensors"


def default_folder() -> Path:
    return cache_folder("quantized")


def _metadata(key: str, tensors: dict[str, Tensor]) -> dict[str, str]:
    checksum = xxh3_128()
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return {"version": str(VERSION), "key": key, "checksum": checksum.hexdigest()}
