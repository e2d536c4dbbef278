import os
from pathlib import Path

import pytest
import torch

# Triton reads this when it is imported, which transformers may do for any test.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

pytest_plugins = [
    "tests.support.brokers",
    "tests.support.checkpoints",
    "tests.support.kubernetes",
    "tests.support.random_models",
    "tests.support.expected",
]
collect_ignore = ["release"]  # too slow for every change: see `make release-check`


def pytest_addoption(parser):
    parser.addoption(
        "--compile-launches",
        action="store_true",
        help="also compile for sm_90 every launch that the Triton kernels' tests make",
    )


@pytest.fixture(scope="session")
def public_data():
    """Third parties' test files, which are not part of this repository."""
    if "BATON_TEST_DATA" not in os.environ:
        pytest.skip("BATON_TEST_DATA does not name a folder of public test files")
    return Path(os.environ["BATON_TEST_DATA"])


def pytest_collection_modifyitems(items):
    """Two lanes run at once. Tests that may start ranks keep to one, since a small machine holds
    only so many. It is the longest job, so it goes first. Others share a lane with their file."""

    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(_lane(item)))
    items.sort(key=lambda item: item.get_closest_marker("xdist_group").args != ("ranks",))


def _lane(item):
    if item.get_closest_marker("slow") and "kernels" not in item.path.parts[-3:]:
        return "ranks"
    whole = item.path.parent if item.path.parent.name == "cpu" else item.path  # one build
    return whole.stem


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
