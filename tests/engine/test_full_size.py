"""Both documented deployments of V3.2, on all eight ranks and 61 layers, without a GPU.

The expected figures were measured separately, on one rank, by patching the engine. A change that
lowers a cost should lower its figure here and in docs/performance.md.
"""

import json
import shlex

import pytest

from baton_core.settings import flag
from baton_engine.config.memory import GIB
from tests.support.manual import ROOT, examples
from tools.random_checkpoint import PUBLISHED
from tools.rehearse import CP, DP, WORKERS, costs_of, show

# For each step: peak GiB, launches, and an MoE layer's collectives and megabytes.
EXPECTED = {
    "dp-prefill": {"prefill 8 × 2,048": (3.1, 3000, 2, 410)},
    "dp-decode": {
        "decode 64 at 4,096": (None, 3500, 2, 6.3),
        "decode 256 at 4,096": (None, 3400, 2, 25),
    },
    "cp-prefill": {"prefill 1 × 65,535": (13.4, 4800, 5, 1680)},
    "cp-decode": {
        "decode 1 at 4,096": (None, 4300, 7, 0.6),
        "decode 64 at 4,096": (None, 4300, 7, 27),
        "prefill 1 × 8,192": (None, 4000, 7, 780),
    },
    "takeover": {
        "prefill 1 × 65,535": (28.9, None, 2, None),
        "prefill 8 × 65,535": (100.5, None, 2, None),
    },
}
# GiB free, and kernel variants first needed after "ready".
EXPECTED_OF_WORKER = {
    "dp-prefill": (21, 79),
    "dp-decode": (21, 15),
    "cp-prefill": (28, 79),
    "cp-decode": (28, 15),
    "takeover": (28, None),
}


def assert_near(measured, expected):
    for value, figure in zip(measured, expected, strict=True):
        assert figure is None or value == pytest.approx(figure, rel=0.15), measured


@pytest.mark.slow
@pytest.mark.xdist_group("full_size")  # it starts no rank
@pytest.mark.parametrize("name", WORKERS)
def test_the_ranks_agree_and_the_costs_are_known(name, capsys):
    cost = costs_of(WORKERS[name])
    assert_near((cost.free_bytes / GIB, cost.late_variants), EXPECTED_OF_WORKER[name])
    steps = {str(step): each for step, each in cost.steps.items()}
    for step, expected in EXPECTED[name].items():
        each = steps[step]
        layer = each.layer_collectives, each.layer_bytes / 1e6
        assert_near((each.peak_bytes / GIB, each.launches, *layer), expected)
        assert each.layer_collectives == expected[2]
        assert each.in_graph == step.startswith("decode")
    show(WORKERS[name], cost)
    report = capsys.readouterr().out
    assert all(step in report for step in steps)


def test_the_flags_are_those_of_the_manual():
    (block,) = (each for each in examples(ROOT / "docs/deploying.md", "sh") if "V3.2" in each)
    commands = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    for flags, command in zip((DP, CP), filter(None, commands), strict=True):
        words = [str(word) for name, value in flags.items() for word in (flag(name), value)]
        assert [word for word in words if word != "True"] == command[3:]


def test_the_config_is_the_published_one(public_data):
    published = json.loads((public_data / "deepseek-v3.2/config.json").read_bytes())
    assert PUBLISHED.items() <= published.items()
