"""Devices and bandwidths, as people write them."""

import re

from baton_core.errors import StartupError

GIB = 2**30
# As nvidia-smi reports them.
DEVICE_MIB = {"H100": 81_559, "H800": 81_559, "H20": 97_871, "H200": 143_771, "B200": 183_359}
_NUMBER = r"(\d+(?:\.\d+)?) ?"
_PREFIXES = "kmgt"


def device_bytes(device: str) -> int:
    if device.upper() in DEVICE_MIB:
        return DEVICE_MIB[device.upper()] * 2**20
    if size := re.fullmatch(_NUMBER + "G(i?)B", device, re.IGNORECASE):
        return int(float(size[1]) * (GIB if size[2] else 10**9))
    raise StartupError(f"--device {device}: give {', '.join(DEVICE_MIB)}, or a size like 48GiB")


def bytes_per_second(bandwidth: str) -> float:
    """A lone `b` is a bit, and a lone `B` a byte."""
    pattern = _NUMBER + f"([{_PREFIXES}])(i?)(b|bits?|bytes?)(?:/s|/sec|ps)?"
    match = re.fullmatch(pattern, bandwidth.strip(), re.IGNORECASE)
    if match is None or not float(match[1]):
        raise StartupError(f"--bandwidth {bandwidth}: give a rate like 400Gb/s or 50GB/s")
    number, prefix, binary, unit = match.groups()
    scale: int = (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1)
    is_bytes = unit == "B" or unit.lower().startswith("byte")
    return float(number) * scale / (1 if is_bytes else 8)
