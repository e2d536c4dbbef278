import subprocess
import sys
from pathlib import Path

from tests.support.checkpoints import RECALL
from tools.smollm2 import smollm2_folder


def abuse(*arguments):
    command = [sys.executable, "-m", "tests.abuse", "--clock", "cpu", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2]).returncode


def test_no_request_holds_up_a_bystander():
    assert abuse("--model", RECALL, "--seconds", "300") == 0


def test_no_bias_over_a_real_vocabulary_holds_up_a_bystander():
    assert abuse("--model", smollm2_folder(), "--context-length", "1024", "--only", "bias") == 0
