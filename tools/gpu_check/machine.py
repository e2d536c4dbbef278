"""Says in one line what the stages will run on, or why they cannot."""

import platform
import sys


def main(device: str) -> None:
    try:
        import pytest  # noqa: F401
        import torch
        import triton

        import baton_cli.main  # noqa: F401
    except ImportError as error:
        version = ".".join(platform.python_version_tuple()[:2])
        sys.exit(
            f"{sys.executable}: {error}. It needs its own torch, Triton and pytest. gpu-bundle/ "
            f"has the rest: `make gpu-bundle PYTHON_VERSION={version}` on a machine with a network."
        )
    gpus = torch.cuda.device_count()
    if device == "cuda" and not gpus:
        sys.exit(f"torch {torch.__version__} sees no GPU. DEVICE=cpu runs the stages without one.")
    devices = f"{gpus} × {torch.cuda.get_device_name()}" if gpus else "no GPU, so at toy sizes"
    stack = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"Python {platform.python_version()}, {stack}; {devices}")


if __name__ == "__main__":
    main(sys.argv[1])
