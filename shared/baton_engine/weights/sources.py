"""Where tensors come from: a folder of safetensors, or just the shapes that a config implies."""

import copy
import json
from hashlib import blake2b
from pathlib import Path
from typing import Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton_core.checkpoint import read_json
from baton_core.errors import StartupError
from baton_kernels import fp8

SCALES = "_scale_inv"  # the suffix of an FP8 weight's sibling

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": fp8.DTYPE,
}
_DIGEST_TENSORS = 2048
_DIGEST_BYTES = 1024


class Source(Protocol):
    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        """Those rows of each named tensor, stacked. Each must have the given shape."""


class Checkpoint:
    """The safetensors files of a folder, memory-mapped, so that only the rows read are touched."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shapes_only = False
        self._files = {path: _open(path) for path in _weight_files(folder)}
        self._paths = {name: path for path, file in self._files.items() for name in file.keys()}  # noqa: SIM118

    def outline(self) -> Self:
        """The same checkpoint as meta tensors, to find any fault before the long load."""
        outline = copy.copy(self)
        outline._shapes_only = True
        return outline

    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        dtypes = {self._check(name, shape) for name in names}
        if len(dtypes) > 1:
            raise StartupError(f"{names[0]} and the same weight of other experts differ in type")
        if self._shapes_only:
            return _meta(names, shape, rows, dtypes.pop())
        parts = [self._files[self._paths[n]].get_slice(n)[rows.start : rows.stop] for n in names]
        return torch.stack(parts) if len(parts) > 1 else torch.unsqueeze(parts[0], 0)

    def digest(self) -> str:
        """Tells checkpoints apart by the first bytes of their tensors, however they are sharded."""
        digest, names = blake2b(digest_size=8), sorted(self._paths)
        sampled = set(names[:: -(-len(names) // _DIGEST_TENSORS)])
        openings = {}
        for path in self._files:
            with path.open("rb") as file:
                header_size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_size))
                for name in sampled & header.keys():
                    start, end = header[name]["data_offsets"]
                    file.seek(8 + header_size + start)
                    openings[name] = file.read(min(end - start, _DIGEST_BYTES))
        for name in sorted(openings):
            digest.update(name.encode() + openings[name])
        return digest.hexdigest()

    def _check(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        if name not in self._paths:
            raise StartupError(f"the weights in {self._folder} lack {name}")
        stored = self._files[self._paths[name]].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}"
            )
        if stored.get_dtype() not in _DTYPES:
            raise StartupError(f"{name} has the unsupported type {stored.get_dtype()}")
        return _DTYPES[stored.get_dtype()]


class PublishedLayout:
    """Meta tensors of the types that DeepSeek publishes, for when only the config is at hand."""

    _NEVER_FP8 = ("embed_tokens", "lm_head", "mlp.gate", "weights_proj", "eh_proj")

    def __init__(self, dtype: torch.dtype, *, quantised: bool) -> None:
        self._dtype = dtype
        self._quantised = quantised
        self.shapes: dict[str, tuple[int, ...]] = {}  # of every tensor asked for

    def read(self, names: list[str], shape: tuple[int, ...], rows: range) -> Tensor:
        self.shapes.update(dict.fromkeys(names, shape))
        dtype = self._dtype
        if len(shape) == 1 or names[0].endswith(SCALES):
            dtype = torch.float32
        elif self._quantised and not names[0].removesuffix(".weight").endswith(self._NEVER_FP8):
            dtype = fp8.DTYPE
        return _meta(names, shape, rows, dtype)


def _meta(names: list[str], shape: tuple[int, ...], rows: range, dtype: torch.dtype) -> Tensor:
    return torch.empty(len(names), len(rows), *shape[1:], dtype=dtype, device="meta")


def _weight_files(folder: Path) -> list[Path]:
    if index := read_json(folder / "model.safetensors.index.json", required=False):
        return [folder / name for name in sorted(set(index.get("weight_map", {}).values()))]
    # Hidden files are the `._` twins that macOS leaves in archives and on shared drives.
    if files := sorted(folder.glob("[!.]*.safetensors")):
        return files
    raise StartupError(f"{folder} has no weights: model.safetensors is missing")


def _open(path: Path) -> safe_open:
    if not path.is_file():
        raise StartupError(f"the weight file {path} is missing")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"the weight file {path} is truncated or damaged: {error}") from None
