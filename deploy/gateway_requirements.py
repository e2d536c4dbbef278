"""Prints the package's dependencies, less those that only workers use.

They are not an extra, because a plain `pip install` must give a working `baton serve`.
"""

import tomllib
from pathlib import Path

_FOR_WORKERS = ("safetensors", "torch", "xxhash")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
for requirement in project["project"]["dependencies"]:
    if not requirement.startswith(_FOR_WORKERS):
        print(requirement)
