"""The stored format of a page. docs/cache-tiers.md describes it.

A file has a section for each KV head, so that any layout can write and read the heads that it
holds. Each section has a checksum that is bound to the file's name. So a file needs no rename to be
safe: whatever is truncated, damaged, half written or another page's fails its check.
"""

import os
from collections.abc import Iterator
from hashlib import blake2b

import numpy as np
from msgspec import json
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from baton_engine.tiers.layout import PageShape

VERSION = 1
SUFFIX = ".kv"

Page = NDArray[np.uint8]  # [held heads, section bytes]

_MAGIC = b"BATONKV" + bytes([VERSION])
_HEADER_BYTES = len(_MAGIC) + 16


def namespace_of(meaning: dict[str, str]) -> str:
    """It begins the name of every file whose bytes have that meaning."""
    return blake2b(json.encode(meaning, order="sorted"), digest_size=16).hexdigest()


def file_name(namespace: str, group: int, key: bytes) -> str:
    return f"{namespace}-{group}-{key.hex()}{SUFFIX}"


def file_bytes(shape: PageShape) -> int:
    return _offset(shape, shape.heads)


def write_page(descriptor: int, name: str, shape: PageShape, page: Page) -> None:
    parts = _interleave(list(_headers(name, shape, page)), page)
    written = os.pwritev(descriptor, parts, _offset(shape, shape.held.start))
    if written < _offset(shape, len(shape.held)):
        raise OSError("a write was cut short, as on a full disk")


def read_page(descriptor: int, name: str, shape: PageShape, page: Page) -> bool:
    """Whether `page` now holds what was written under that name."""
    headers = [bytearray(_HEADER_BYTES) for _ in shape.held]
    read = os.preadv(descriptor, _interleave(headers, page), _offset(shape, shape.held.start))
    return read == _offset(shape, len(shape.held)) and headers == list(_headers(name, shape, page))


def seems_written(descriptor: int, shape: PageShape) -> bool:
    """Without reading the page: whether a write of the held heads reached the last of them."""
    return os.pread(descriptor, len(_MAGIC), _offset(shape, shape.held[-1])) == _MAGIC


def is_blank(descriptor: int, shape: PageShape) -> bool:
    """Whether the last of the held heads is still as it was when the file was made."""
    return not any(os.pread(descriptor, _HEADER_BYTES, _offset(shape, shape.held[-1])))


def _offset(shape: PageShape, head: int) -> int:
    return head * (_HEADER_BYTES + shape.section_bytes)


def _headers(name: str, shape: PageShape, page: Page) -> Iterator[bytearray]:
    for head, section in zip(shape.held, page, strict=True):
        seed = xxh3_64_intdigest(f"{name}/{head}".encode())
        yield bytearray(_MAGIC + xxh3_128_digest(section, seed))


def _interleave(headers: list[bytearray], page: Page) -> list[bytearray | memoryview]:
    pairs = zip(headers, page, strict=True)
    return [part for header, section in pairs for part in (header, section.data)]
