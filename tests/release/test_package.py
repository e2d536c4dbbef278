"""Each way to install Baton, without the dev extra, which could hide a missing dependency."""

import re
import sys
import tomllib
import zipfile

import pytest

from tests.release.environments import check_serves, new_environment, run

# Not the dev extra, whose oracle has lower bounds of its own.
TEST_TOOLS = [
    *("anthropic", "httpx", "hypothesis", "jsonschema", "openai", "pyyaml", "trustme"),
    *("pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"),
]
# These need a browser or a reference library, such as transformers, which has floors of its own.
NEED_OTHER_TOOLS = [
    *("status_page", "published_templates", "templates"),
    *("request_cases", "tiktoken_model", "tokenizer_files", "v4_prompts"),
]


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone)
    return folder


def test_the_wheel_holds_the_packages_and_the_licence_alone(dist):
    names = zipfile.ZipFile(*dist.glob("*.whl")).namelist()
    assert all(name.startswith("baton_") and "/csrc/" not in name for name in names)
    assert {"LICENSE", "NOTICE", "gateway.proto"} <= {name.rpartition("/")[2] for name in names}


@pytest.mark.parametrize("archive", ["*.whl", "*.tar.gz"])
def test_an_archive_serves(archive, dist, tmp_path):
    check_serves(new_environment(tmp_path, *dist.glob(archive)))


def test_a_git_url_serves(clone, tmp_path):
    check_serves(new_environment(tmp_path, f"git+{clone.as_uri()}"))


def test_the_lowest_versions_serve_and_pass_the_tests_of_gateway_and_core(clone, dist, tmp_path):
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    lowest = [re.sub(r">=([^,]+).*", r"==\1", each) for each in project["dependencies"]]
    programs = new_environment(tmp_path, *dist.glob("*.whl"), *lowest)
    check_serves(programs)

    run(programs / "pip", "install", *TEST_TOOLS, *lowest)
    tests = ["tests/core", "tests/gateway"]
    tests += [f"--ignore=tests/gateway/test_{name}.py" for name in NEED_OTHER_TOOLS]
    print(run(programs / "pytest", "-q", "-m", "not slow", *tests, cwd=clone))
