"""The safetensors files of a folder, memory-mapped, so that only the rows read are touched."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton_core.checkpoint.files import SINGLE_FILE, named_weight_files
from baton_core.errors import StartupError
from baton_engine.weights.reading import Extent

_LENGTH_BYTES = 8  # of the number that opens a file, and gives the length of its JSON header


class WeightFiles:
    """A collection of the tensors' names, which iterates in sorted order."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[Path, safe_open] = {}
        self._paths: dict[str, Path] = {}
        self._stats: dict[Path, os.stat_result] = {}
        self._extents: dict[str, Extent] = {}
        # Hidden files are the `._` twins that macOS leaves in archives and on shared drives.
        present = sorted(folder.glob("[!.]*.safetensors"))
        if named := named_weight_files(folder):
            for name in named:
                self._add(folder / name)
        elif folder / SINGLE_FILE in present:
            self._add(folder / SINGLE_FILE)
            # Beside it may lie a draft layer, which is read, or an older copy, which is not.
            for path in present:
                if self._paths.keys().isdisjoint(_open(path).keys()):
                    self._add(path)
        else:
            for path in present:
                self._add(path)
        if not self._files:
            raise StartupError(f"{folder} has no weights: {SINGLE_FILE} is missing{_hint(folder)}")
        self.unread_files = [path.name for path in present if path not in self._files]

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._paths))

    def slice(self, name: str) -> Any:
        """It has the tensor's shape and type, and reads rows when it is indexed."""
        return self._files[self._paths[name]].get_slice(name)

    def stored_bytes(self, name: str) -> Tensor:
        """A view of the file, and not a copy."""
        return _as_bytes(self._files[self._paths[name]].get_tensor(name))

    def extent(self, name: str) -> Extent:
        """Where the tensor's bytes lie, which the safetensors library does not tell."""
        if name not in self._extents:
            path = self._paths[name]
            extents = _read_extents(path, self._stats[path])
            self._extents |= {key: extents[key] for key in extents if self._paths.get(key) == path}
        return self._extents[name]

    def stamp(self) -> str:
        """Changes whenever a file is written or replaced."""
        stats = (path.stat() for path in self._files)
        return str([(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats])

    def _add(self, path: Path) -> None:
        file = self._files[path] = _open(path)
        self._stats[path] = path.stat()
        for name in file.keys():  # noqa: SIM118
            first = self._paths.setdefault(name, path)
            if first == path:
                continue
            if not torch.equal(self.stored_bytes(name), _as_bytes(file.get_tensor(name))):
                raise StartupError(f"{first} and {path.name} hold different values for {name}")


def _read_extents(path: Path, stat: os.stat_result) -> dict[str, Extent]:
    """The library has validated this header."""
    whole = Extent(path, stat, 0, stat.st_size)
    length = int.from_bytes(whole.part(0, _LENGTH_BYTES).read(), "little")
    header = msgspec.json.decode(whole.part(_LENGTH_BYTES, length).read())
    header.pop("__metadata__", None)
    extents = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        extents[name] = whole.part(_LENGTH_BYTES + length + start, stop - start)
    return extents


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _hint(folder: Path) -> str:
    if any(folder.glob("pytorch_model*.bin")):
        return "; pytorch_model.bin is a pickle, which can run code, so convert it to safetensors"
    return ""


def _open(path: Path) -> safe_open:
    if not path.is_file():
        raise StartupError(f"the weight file {path} is missing")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"the weight file {path} is truncated or damaged: {error}") from None
