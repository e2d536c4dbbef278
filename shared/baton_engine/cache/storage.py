"""The tensors of one rank's cache."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from baton_engine.cache.description import Buffer, Portion, bytes_per_token
from baton_engine.distributed.devices import upload
from baton_kernels import Ops, Paged


class KVCache:
    def __init__(self, held: Portion, pages: int, page_size: int, ops: Ops) -> None:
        self.held = held
        self.pages = pages
        self.spare_page = pages  # one more, which takes what the padding of a step writes
        self.page_size = page_size
        self.page_bytes = page_size * bytes_per_token(held)
        self.ops = ops
        # Left empty: on a CPU, a page costs no memory until it or a neighbour is written.
        self._buffers = {
            buffer.name: Paged(
                *(
                    ops.empty((pages + 1, len(heads), page_size, width), dtype)
                    for width, dtype in buffer.parts
                )
            )
            for buffer, heads in held.items()
        }

    def __getitem__(self, buffer: Buffer) -> Paged:
        return self._buffers[buffer.name]

    def export(self, pages: list[int], portion: Portion) -> Tensor:
        """A copy of that portion of the pages, as bytes."""
        size = len(pages) * self.page_size * bytes_per_token(portion)
        data = torch.empty(size, dtype=torch.uint8, device=self.ops.device)
        self._copy(self.ops.gather_pages, pages, portion, data)
        return data

    def restore(self, pages: list[int], portion: Portion, data: Tensor) -> None:
        """Write what `export` gave for the same portion, here or on another rank."""
        self._copy(self.ops.scatter_pages, pages, portion, data)

    def _copy(
        self,
        op: Callable[[Tensor, Tensor, Tensor], None],
        pages: list[int],
        portion: Portion,
        data: Tensor,
    ) -> None:
        index = upload(torch.tensor(pages, dtype=torch.int32), self.ops.device)
        parts = list(self._bytes(portion))
        pieces = data.split([len(pages) * part[0].numel() for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            op(part, index, piece.view(len(pages), *part.shape[1:]))

    def _bytes(self, portion: Portion) -> Iterator[Tensor]:
        for buffer, heads in portion.items():
            paged, first = self[buffer], heads.start - self.held[buffer].start
            for part in (paged.values, paged.scales):
                if part is not None:
                    yield part.view(torch.uint8)[:, first : first + len(heads)]
