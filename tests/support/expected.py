"""Checkpoints and transformers' answers on disk, for a machine that lacks the pinned release.

The checkpoints are kept too, since another torch or CPU may draw other random weights.
"""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support.oracle import Judge, oracle
from tests.support.random_models import RANDOM_MODELS


def pytest_addoption(parser):
    parser.addoption("--expected", type=Path, help="read checkpoints and expected values here")
    parser.addoption(
        "--record-expected",
        action="store_true",
        help="run only the tests that need them, and write them there",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--record-expected"):
        items[:] = [item for item in items if "with_oracle" in item.fixturenames]


@pytest.fixture
def with_oracle(request):
    """From a checkpoint's fixture, or a family of `random_model`, to its folder and its judge."""
    root, records = map(request.config.getoption, ("--expected", "--record-expected"))

    def written(name):
        if name in RANDOM_MODELS:
            model = request.getfixturevalue("random_model")(name, 1)
            return model.folder, model.judge
        folder = request.getfixturevalue(name)
        return folder, oracle(folder)

    def checkpoint(name):
        if root is None:
            return written(name)
        folder, judge = root / name, None
        if records:
            source, judge = written(name)
            if not folder.exists():
                shutil.copytree(source, folder)
        return folder, Recorded(root / f"{name}-answers", judge)

    return checkpoint


class Recorded(Judge):
    def __init__(self, folder, source=None):
        self._folder, self._source = folder, source

    def logits(self, tokens):
        return self._answer("logits", tokens)

    def draft_logits(self, tokens, drafts):
        return self._answer("draft_logits", tokens, drafts)

    def _answer(self, question, *arguments):
        digest = sha256(json.dumps(arguments).encode()).hexdigest()[:16]
        path = self._folder / f"{question}-{digest}.safetensors"
        if self._source:
            self._folder.mkdir(exist_ok=True)
            save_file({question: getattr(self._source, question)(*arguments)}, path)
        assert path.exists(), (
            f"no {question} were recorded for {arguments}: either other tokens were sampled than "
            "on a CPU, or the tests have changed since `make gpu-bundle`"
        )
        return load_file(path)[question]
