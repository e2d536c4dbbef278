"""A back end whose KV buffers are views into one allocation, as FlashMLA's would be."""

import torch

from baton_kernels import Ops, Paged, fp8

ALIGNMENT = 4  # bytes: a float32 view cannot start anywhere else


class InterleavedOps(Ops):
    """The reference ops, with one row of bytes for each token that holds all a layer's buffers."""

    name = "PyTorch reference, interleaved"

    def allocate_kv(self, pages, page_size, shapes):
        parts = []  # heads, width and type
        for shape in shapes:
            parts.append((shape.heads, shape.width, shape.dtype))
            if shape.dtype == fp8.DTYPE:
                parts.append((shape.heads, fp8.blocks(shape.width), torch.float32))
        sizes = [heads * width * dtype.itemsize for heads, width, dtype in parts]
        padded_sizes = [size + -size % ALIGNMENT for size in sizes]
        rows = self.empty((pages, page_size, sum(padded_sizes)), torch.uint8)

        views = []
        for (heads, width, dtype), field in zip(parts, rows.split(padded_sizes, -1), strict=True):
            vectors = field.view(dtype)[..., : heads * width]
            views.append(vectors.unflatten(-1, (heads, width)).transpose(1, 2))

        buffers = []
        for shape in shapes:
            values = views.pop(0)
            scales = views.pop(0) if shape.dtype == fp8.DTYPE else None
            buffers.append(Paged(values, scales))
        return buffers
