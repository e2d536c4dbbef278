"""Bounds on the copies between a device and its host tier."""

SLICE_BYTES = 16 << 20  # that a rank copies at once, unless one page is larger
SLICES_IN_FLIGHT = 16  # in each direction


def slice_pages(page_bytes: int) -> int:
    return max(SLICE_BYTES // page_bytes, 1)


def staging_bytes(page_bytes: int) -> int:
    """What the copies take of a device. Each direction has one more slice to reorder bytes in."""
    return 2 * (SLICES_IN_FLIGHT + 1) * max(SLICE_BYTES, page_bytes)
