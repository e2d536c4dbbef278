import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import RECALL, SMOLLM


@pytest.mark.parametrize(
    "arguments",
    [
        ["--model", RECALL, "--seconds", "300"],
        ["--model", SMOLLM, "--context-length", "1024", "--only", "bias"],
    ],
    ids=["recall", "real-vocabulary"],
)
def test_no_request_holds_up_a_bystander(arguments):
    command = [sys.executable, "-m", "tests.abuse", "--clock", "cpu", *arguments]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
