"""The input of a matrix product, which the op before it may have quantised already."""

from dataclasses import dataclass

from torch import Tensor

from baton_kernels import fp8


@dataclass(frozen=True, slots=True)
class Quantised:
    """Rows [T, width] in FP8. Only a back end that multiplies in FP8 makes these."""

    values: Tensor
    scales: Tensor  # [T, ⌈width/128⌉], with any strides
    original: Tensor | None = None  # kept if an unquantised matrix may read the rows too

    def __len__(self) -> int:
        return len(self.values)


Activations = Tensor | Quantised


def unquantised(x: Activations) -> Tensor:
    if not isinstance(x, Quantised):
        return x
    return fp8.dequantise(x.values, x.scales) if x.original is None else x.original


def take_rows(x: Activations, rows: slice) -> Activations:
    if isinstance(x, Tensor):
        return x[rows]
    return Quantised(
        x.values[rows], x.scales[rows], None if x.original is None else x.original[rows]
    )
