import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.support.brokers", "tests.support.checkpoints"]


@pytest.fixture(scope="session")
def public_data():
    """Third parties' test files, which are not part of this repository."""
    if "BATON_TEST_DATA" not in os.environ:
        pytest.skip("BATON_TEST_DATA does not name a folder of public test files")
    return Path(os.environ["BATON_TEST_DATA"])
