"""Both documented deployments of V3.2, at 61 layers, without a GPU.

This rehearses the first rank of each worker, and `make release-check` every rank. A change that
moves a cost should move its figure here and in docs/performance.md.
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
    "dp-prefill": {"prefill 8 × 2,048": (0.70, 2925, 3, 156)},
    "dp-decode": {
        "decode 64 at 4,096": (0.04, 1930, 2, 4.9),
        "decode 256 at 4,096": (0.16, 1870, 2, 19.5),
        "decode 248 + prefill 1 × 100 at 4,096": (0.36, 1990, 2, 39),
    },
    "dp16": {
        "decode 256 at 4,096": (0.15, 1990, 4, 21),
        "prefill 16 × 2,048": (0.60, 6230, 10, 268),
    },
    "cp-prefill": {"prefill 1 × 65,535": (4.55, 9420, 13, 703)},
    "cp-decode": {
        "decode 64 at 4,096": (0.28, 1960, 2, 12.8),
        "prefill 1 × 8,192": (2.3, 1735, 2, 411),
    },
    "takeover": {"prefill 8 × 8,192 at 57,343": (3.67, 9160, 12, 622)},
}
MOST_LAUNCHES_IN_A_GRAPH = 2000


def check_costs(name, cost, expected=EXPECTED):
    assert cost.late_variants == 0
    assert cost.budgeted_bytes < cost.free_bytes
    for step, each in cost.steps.items():
        assert step.prompt_tokens <= cost.chunk_size
        assert max(each.peak_bytes, each.worst_peak_bytes) <= cost.budgeted_bytes
        assert each.in_graph == (step.decoding > 0)
        assert each.launches <= MOST_LAUNCHES_IN_A_GRAPH or not each.in_graph
        assert each.crossings == pytest.approx(1 if name == "dp16" else 0, abs=0.02)
    steps = {str(step): each for step, each in cost.steps.items()}
    for step, (peak, launches, collectives, megabytes) in expected[name].items():
        each = steps[step]
        assert each.peak_bytes / GIB == pytest.approx(peak, rel=0.15)
        assert each.launches == pytest.approx(launches, rel=0.1)
        assert each.layer_collectives == collectives
        assert each.layer_bytes / 1e6 == pytest.approx(megabytes, rel=0.1)


@pytest.mark.slow
@pytest.mark.xdist_group("full_size")  # it starts no rank
@pytest.mark.parametrize("name", WORKERS)
def test_the_costs_are_known_and_within_the_budget(name, capsys):
    cost = costs_of(WORKERS[name], every_rank=False)
    check_costs(name, cost)
    show(WORKERS[name], cost)
    report = capsys.readouterr().out
    assert all(str(step) in report for step in cost.steps)


def test_the_flags_are_those_of_the_manual():
    (block,) = (each for each in examples(ROOT / "docs/deploying.md", "sh") if "V3.2" in each)
    commands = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    for flags, command in zip((DP, CP), filter(None, commands), strict=True):
        words = [str(word) for name, value in flags.items() for word in (flag(name), value)]
        assert [word for word in words if word != "True"] == command[3:]


def test_the_config_is_the_published_one(public_data):
    published = json.loads((public_data / "deepseek-v3.2/config.json").read_bytes())
    assert PUBLISHED.items() <= published.items()
