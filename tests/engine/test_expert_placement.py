"""Placing experts on ranks, from saved counts, from SGLang's files, and from nothing."""

import json
import os
import random
import re
import shlex
import sys
from collections import Counter

import pytest
import torch

from baton_core.errors import StartupError
from baton_core.settings import Settings
from baton_engine.balance.packing import pack_experts
from baton_engine.balance.placement import place_experts
from baton_engine.models.registry import read_config
from tests.support.checkpoints import RECALL

SMALL = read_config(RECALL)  # a dense layer, a layer of 16 experts in 4 groups, and a draft layer
LARGE = SMALL.model_copy(update={"n_routed_experts": 256, "n_group": 8, "num_hidden_layers": 9})
ZEROS = [0] * 16
SKEWED = [900, 700, *range(10, 150, 10)]
IN_ORDER = list(range(16))
FOUR_MORE = {"tp_size": 4, "ep_num_redundant_experts": 4}


def place(model=SMALL, role="decode", location=None, **flags):
    if location is not None:
        is_json = isinstance(location, dict | list)
        flags["init_expert_location"] = json.dumps(location) if is_json else str(location)
    settings = Settings.load(dist_init_addr="leader:1", **flags)
    return place_experts(settings, model, settings.layout(role), role)


def split(slots, parts):
    size = len(slots) // parts
    return [slots[first : first + size] for first in range(0, len(slots), size)]


def busiest_over_mean(slots, loads, ranks):
    """Also checks that every expert has a slot, and that no rank has one twice."""
    copies = Counter(slots)
    assert sorted(copies) == list(range(len(loads)))
    assert all(len(set(held)) == len(held) for held in split(slots, ranks))
    totals = [sum(loads[each] / copies[each] for each in held) for held in split(slots, ranks)]
    return max(totals) * ranks / sum(loads)


def skewed_loads(kind, seed):
    chance = random.Random(seed)
    loads = {
        "zipf": [1 / place for place in range(1, 257)],
        "lognormal": [chance.lognormvariate(0, 1) for _ in range(256)],
        "four hot": [64] * 4 + [chance.uniform(0.5, 1.5) for _ in range(252)],
    }[kind]
    return [round(load * 1e5) for load in chance.sample(loads, 256)]


@pytest.mark.parametrize("kind", ["zipf", "lognormal", "four hot"])
@pytest.mark.parametrize(("ranks", "nodes"), [(8, 1), (16, 2), (32, 4)])
def test_the_busiest_rank_comes_within_a_tenth_of_the_mean(kind, ranks, nodes):
    counts = [skewed_loads(kind, layer) for layer in range(9)]
    flags = {"tp_size": ranks, "nnodes": nodes, "ep_num_redundant_experts": 32}
    placed = place(LARGE, location={"logical_count": counts}, **flags)
    assert list(placed) == list(range(1, 9))
    for layer, slots in placed.items():
        assert len(slots) == 288
        assert busiest_over_mean(range(256), counts[layer], ranks) > 1.1
        assert busiest_over_mean(slots, counts[layer], ranks) <= 1.1


def test_deepseeks_example_is_better_balanced_than_its_published_placement():
    loads = [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86]
    published = [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1]
    ours = [expert for held in pack_experts(loads, 16, 8, nodes=2, groups=4) for expert in held]
    assert busiest_over_mean(ours, loads, 8) <= 1.1 < busiest_over_mean(published, loads, 8)


def test_a_group_stays_on_one_node_unless_that_overloads_the_node():
    def groups_by_node(loads):
        location = {"logical_count": [ZEROS, loads]}
        slots = place(location=location, nnodes=2, **FOUR_MORE)[1]
        assert busiest_over_mean(slots, loads, 4) <= 1.05
        return sorted(sorted({expert // 4 for expert in held}) for held in split(slots, 2))

    assert groups_by_node([90, 10, 10, 10, 80, 20, 10, 10, *[10] * 8]) in (
        [[0, 2], [1, 3]],
        [[0, 3], [1, 2]],
    )
    assert all(0 in groups for groups in groups_by_node([500] * 4 + [10] * 12))


def test_any_loads_and_any_number_of_copies_give_a_valid_placement():
    chance = random.Random(0)
    for _ in range(200):
        ranks = chance.choice([2, 3, 4, 6, 8, 24])
        slots = ranks * chance.randint(-(-16 // ranks), 16)
        loads = [1, *chance.choices([0, 0, 1, 7, 10**15], k=15)]
        packing = pack_experts(loads, slots, ranks, nodes=2 - ranks % 2, groups=4)
        assert [len(held) for held in packing] == [slots // ranks] * ranks
        busiest_over_mean([expert for held in packing for expert in held], loads, ranks)


def test_without_counts_or_copies_the_experts_are_in_order():
    assert place(tp_size=4, nnodes=2, location="trivial") == {1: tuple(IN_ORDER)}
    assert place(tp_size=4, speculative_algorithm="EAGLE") == dict.fromkeys([1, 2], tuple(IN_ORDER))


def test_redundant_experts_need_no_counts():
    slots = place(**FOUR_MORE)[1]
    assert len(slots) == 20 and busiest_over_mean(slots, [1] * 16, 4) == 1


def test_a_worker_of_one_rank_holds_each_expert_once():
    flags = FOUR_MORE | {"prefill_tp_size": 1, "location": {"logical_count": [ZEROS, SKEWED]}}
    assert place(role="prefill", **flags) == {1: tuple(IN_ORDER)}
    assert len(place(role="decode", **flags)[1]) == 20


def test_each_role_balances_its_own_counts_or_else_the_meshs():
    by_role = {"prefill": [ZEROS, SKEWED[::-1], ZEROS], "decode": [ZEROS, SKEWED, SKEWED]}
    whole = [ZEROS, [a + b for a, b in zip(SKEWED, SKEWED[::-1], strict=True)], SKEWED]
    location = {"version": 1, "logical_count": whole, "logical_count_by_role": by_role}
    flags = FOUR_MORE | {"location": location, "speculative_algorithm": "EAGLE"}
    prefill = place(role="prefill", **flags)
    decode = place(role="decode", **flags)
    assert busiest_over_mean(prefill[1], SKEWED[::-1], 4) <= 1.1
    assert busiest_over_mean(decode[1], SKEWED, 4) <= 1.1
    assert prefill[1] != decode[1] == prefill[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        {"format": "baton-expert-counts", "version": 1, "logical_count": [ZEROS, SKEWED], "new": 1},
        {"rank": 0, "logical_count": [[ZEROS, [900, *ZEROS[1:]]], [ZEROS, [0, *SKEWED[1:]]]]},
        {"version": 1.0, "logical_count": [ZEROS, [count / 4 for count in SKEWED], ZEROS]},
    ],
    ids=["ours", "by step", "fractions"],
)
def test_the_same_counts_in_any_form_give_the_same_placement(document, encoding, tmp_path):
    file = tmp_path / "my counts.txt"
    file.write_text(json.dumps(document, indent=2), encoding, newline="\r\n")
    expected = place(location={"logical_count": [ZEROS, SKEWED]}, **FOUR_MORE)
    assert place(location=file, **FOUR_MORE) == expected != place(**FOUR_MORE)


def test_sglangs_placement_is_kept_but_for_a_second_copy_on_a_rank():
    given = [*IN_ORDER[::-1], 15, 14, 13, 12]
    location = {"physical_to_logical_map": [given, given]}
    assert place(location=location, **FOUR_MORE) == {1: tuple(given)}
    location = {"physical_to_logical_map": [given, [0, 0, 0, *IN_ORDER[1:], 1, 2]]}
    assert place(location=location, **FOUR_MORE) == {1: (0, 1, 2, 3, 4, *IN_ORDER[3:], 1, 2)}


def test_a_pickle_is_refused_with_a_command_that_converts_it(tmp_path, monkeypatch, capsys):
    file = tmp_path / "expert_distribution_recorder_1.5.pt"
    torch.save({"rank": 0, "logical_count": torch.tensor([[ZEROS, SKEWED]])}, file)
    with pytest.raises(StartupError, match="no pickle") as refusal:
        place(location=file)
    _, _, program, *_ = shlex.split(str(refusal.value).partition("with: ")[2])
    monkeypatch.setattr(sys, "argv", ["-c", str(file)])
    exec(program)
    slots = place(location=capsys.readouterr().out, **FOUR_MORE)[1]
    assert busiest_over_mean(slots, SKEWED, 4) <= 1.1


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("missing.json", "missing.json cannot be read: No such file"),
        ('{"logical_count": [[1,', "not valid JSON: Expecting value: line 1 column 23"),
        (os.devnull, "it is empty"),
        ('{"logical_count": [[NaN]]}', "$.logical_count[0][0]"),
        ([ZEROS, SKEWED], "expected a JSON object with logical_count"),
        ({"error": {"message": "No worker"}}, "successful reply"),
        ({"format": "baton-bench", "version": 1}, "its format is baton-bench"),
        ({"format": "baton-expert-counts", "version": 2}, "its version is 2"),
        ({"logical_count": [SKEWED]}, "rows for 1 layers, but this model has 2"),
        ({"logical_count": [SKEWED] * 61}, "rows for 61 layers"),
        ({"logical_count": [[ZEROS, SKEWED], [ZEROS]]}, "rows for 1 layers"),
        ({"logical_count": [ZEROS, SKEWED * 2]}, "32 experts, but this model has 16"),
        ({"logical_count": [ZEROS, [-1, *SKEWED[1:]]]}, ">= 0 - at `$.logical_count[1][0]`"),
        ({"logical_count": [ZEROS, [*SKEWED[1:], "7"]]}, "got `str` - at `$.logical_count[1][15]`"),
        ({"logical_count": [ZEROS, [1e308] * 16]}, "$.logical_count[1][0]"),
        ({"logical_count": [ZEROS, [10**400] * 16]}, "$.logical_count[1][0]"),
        ({"logical_count": None}, "got `null`"),
        ({"logical_count": [ZEROS, ZEROS]}, "every count is zero"),
        ({"physical_to_logical_map": [IN_ORDER] * 2}, "--ep-num-redundant-experts 0, not 4"),
        ({"physical_to_logical_map": [list(range(20))] * 2}, "names expert 16"),
        ({"physical_to_logical_map": [[0] * 20] * 2}, "no slot for expert 1"),
    ],
)
def test_a_location_that_cannot_work_is_refused_with_its_cause(location, cause):
    with pytest.raises(StartupError, match=f"^--init-expert-location.*{re.escape(cause)}"):
        place(location=location, **FOUR_MORE)


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ({"tp_size": 3}, [2, 5]),
        ({"tp_size": 4, "ep_num_redundant_experts": 5}, [4, 8]),
        ({"tp_size": 4, "prefill_tp_size": 6, "ep_num_redundant_experts": 2}, [8, 20]),
        ({"tp_size": 2, "ep_num_redundant_experts": 32}, [14, 16]),
    ],
)
def test_a_wrong_number_of_copies_is_refused_with_numbers_that_suit_the_whole_mesh(flags, values):
    with pytest.raises(
        StartupError, match="--ep-num-redundant-experts to {} or {}".format(*values)
    ):
        place(**flags)
    for role in ("prefill", "decode"):
        for value in values:
            assert len(place(role=role, **flags | {"ep_num_redundant_experts": value})[1]) > 16


def test_a_model_without_experts_has_no_slots_and_refuses_to_place_any():
    dense = SMALL.model_copy(update={"first_k_dense_replace": 2})
    assert place(dense, tp_size=3, enable_eplb=True) == {}
    with pytest.raises(StartupError, match="--ep-num-redundant-experts must be 0"):
        place(dense, **FOUR_MORE)
    with pytest.raises(StartupError, match="--init-expert-location needs a model with experts"):
        place(dense, location="counts.json")
