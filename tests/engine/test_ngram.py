import pytest

from baton_engine.speculation.ngram import NgramContext


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 7, 8, 9, 0, 1, 2], [7, 8, 9]),
        ([5, 1, 2, 7, 7, 7, 6, 1, 2, 8, 8, 8, 5, 1, 2], [7, 7, 7]),  # the longer match wins
        ([3, 4, 3, 4], [3, 4, 3]),
        ([0xD800, 129_279, 4, 0xD800, 129_279], [4, 0xD800, 129_279]),
    ],
)
def test_ngram_drafts(tokens, drafts):
    assert NgramContext(tokens[:-1], 3).propose(tokens[-1:]) == drafts


def test_after_a_wrong_ngram_draft_the_next_waits_for_two_guesses_to_come_true():
    context = NgramContext([1, 2, 3, 4, 5, 6, 7, 1], 2)
    assert context.propose([2]) == [3, 4]
    assert context.propose([3, 9]) == []  # no match
    assert context.propose([3, 4]) == []  # it guesses 5 and 6
    assert context.propose([5]) == []
    assert context.propose([6]) == [7, 1]
