"""The releases of Python, torch and Triton that Baton has been checked with."""

PYTHONS = ("3.11", "3.12")
# Each torch, and the Triton that its CUDA build installs. `make release-check` tries every pair.
TRITON_OF_TORCH = {"2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8"}
# The default tiles are chosen so that this release spills no registers.
REFERENCE_TRITON = "3.7.1"

CHECKED = {
    "Python": PYTHONS,
    "torch": tuple(TRITON_OF_TORCH),
    "Triton": tuple(dict.fromkeys(TRITON_OF_TORCH.values())),
}


def release(version: str) -> str:
    """2.11 for 2.11.0+cu130."""
    return ".".join(version.split(".")[:2])
