"""The table of the peers' flags, against the lists that were read from their wheels."""

import re

import pytest

from baton_cli.flags import CommandLineError
from baton_cli.flags.spellings import OWN_FLAGS, PEER_FLAGS, SPELLINGS, full_spelling
from baton_cli.peers.rules import Refused, Same, Takes, Translated, Unneeded
from baton_cli.peers.table import TOPICS
from tests.release.peer_wheels import LISTS, RELEASES
from tests.support.command_lines import given, problems, read

RULES = [rule for topic in TOPICS for rule in topic.rules]
# Published lines have these, from releases before or between the three, or from `sglang serve`.
OF_OTHER_RELEASES = """
    --calculate-kv-scales --cuda-graph-sizes --disable-cascade-attn
    --disable-frontend-multiprocessing --disable-piecewise-cuda-graph --dsa-prefill-cp-mode
    --enable-deepep-moe --enable-dsa-prefill-context-parallel --enable-ep-moe
    --enable-flashinfer-mla --enable-prefill-context-parallel --enable-reasoning
    --guided-decoding-backend --max-seq-len-to-capture --model-type --nsa-prefill-cp-mode
    --num-scheduler-steps --prefill-cp-mode --rope-scaling --rope-theta --swap-space --task
"""
# What the table may say of a flag, by the number of values that argparse gives it. SGLang 1.0
# gives ? to the flags that it has removed.
FITS = {"0": [""], "1": ["=", "+"], "+": ["+", "*"], "*": ["*", "+"], "?": ["?", "", "="]}


def listed(release):
    return dict(line.split() for line in (LISTS / f"{release}.txt").read_text().splitlines())


def of_class(kind):
    return [flag for flag in PEER_FLAGS.values() if isinstance(flag.rule, kind)]


def effect(spelling):
    flag, is_on = SPELLINGS[spelling]
    return flag.takes if isinstance(flag.rule, Unneeded) else (flag.rule, is_on)


def with_value(flag, value):
    return f"M {flag.name}" if flag.takes is Takes.NOTHING else f"M {flag.name} '{value}'"


@pytest.mark.parametrize("release", RELEASES)
def test_every_flag_is_in_a_class_and_takes_its_values(release):
    flags = listed(release)
    peer = "vLLM" if release.startswith("vllm") else "SGLang"
    assert len(flags) > 250
    assert [name for name in flags if name not in SPELLINGS] == []
    for name, values in flags.items():
        flag, is_on = SPELLINGS[name]
        assert isinstance(flag.rule, Same | Translated | Unneeded | Refused), name
        assert flag.takes in FITS[values], name
        assert peer in flag.peers or name == "--disable-flashinfer-autotune", name  # SGLang's too
        assert not (name.startswith("--no-") and is_on), name


def test_the_table_invents_no_flag():
    real = {name for release in RELEASES for name in listed(release)}
    assert sorted(PEER_FLAGS.keys() - real) == OF_OTHER_RELEASES.split()


def test_advice_and_translations_name_only_flags_that_baton_has():
    named = {name for rule in RULES for name in re.findall(r"--[a-z-]+", rule.text)}
    assert named - OWN_FLAGS.keys() == {"--revision"}
    assert {flag.name for flag in of_class(Same)} - OWN_FLAGS.keys() == {"--config"}


def test_each_unneeded_flag_changes_nothing_and_says_why():
    flags = [flag for flag in of_class(Unneeded) if flag.name not in OWN_FLAGS]
    text = "M" + "".join(with_value(flag, 7).removeprefix("M") for flag in flags)
    assert given(text) == {}
    assert read(text).notices == [f"{flag.name} has no effect: {flag.rule.text}" for flag in flags]


def test_an_unneeded_flag_that_is_also_a_setting_has_the_settings_notice():
    for flag in of_class(Unneeded):
        if flag.name in OWN_FLAGS:
            line = read(with_value(flag, "static" if "algorithm" in flag.name else 1))
            notices = [*line.notices, *line.settings.notices(on_gpu=True)]
            assert notices == [f"{flag.name} has no effect: {flag.rule.text}"]


def test_all_refused_flags_are_reported_at_once_with_their_advice():
    flags = of_class(Refused)
    found = problems("M" + "".join(with_value(flag, 7).removeprefix("M") for flag in flags))
    assert len(found) == len(flags)
    for flag, problem in zip(flags, found, strict=True):
        assert problem.startswith(flag.name) and problem.endswith(flag.rule.text)


def test_a_refused_flag_passes_when_it_is_off_or_harmless():
    switches = [flag for flag in of_class(Refused) if flag.takes is Takes.NOTHING]
    assert given(" ".join(["M", *(f"{flag.name}=false" for flag in switches)])) == {}
    for flag in of_class(Refused):
        for value in flag.harmless:
            assert given(with_value(flag, value)) == {}


@pytest.mark.parametrize("value", ["", "-3", '{"a": [], "decode": 1, "model": {}}'])
def test_no_value_of_a_translated_flag_ends_in_a_traceback(value):
    """Each is taken, or refused in a message that names a flag."""
    for flag in {each.rule: each for each in of_class(Translated)}.values():
        if flag.name not in ("--download-dir", "--hf-token"):  # which export variables
            try:
                read(with_value(flag, value), "decode")
            except CommandLineError as error:
                assert all("-" in problem.split()[0] for problem in error.problems), error


@pytest.mark.parametrize("release", RELEASES)
def test_an_abbreviation_means_what_it_does_in_its_release_or_is_refused(release):
    names = sorted(name for name in listed(release) if name.startswith("--"))
    found = 0
    for before, name, after in zip(["", *names], names, [*names[1:], ""], strict=False):
        prefixes = (name[:end] for end in range(3, len(name)))
        unique = (
            each for each in prefixes if each not in (before[: len(each)], after[: len(each)])
        )
        shortest = next(unique, name)
        if shortest in SPELLINGS and shortest != name:  # a whole flag of another server
            continue
        try:
            meant = full_spelling(shortest)
        except ValueError as error:
            assert "write it in full" in str(error)
        else:
            found += 1
            assert effect(meant) == effect(name), shortest
    assert found > len(names) / 2
