"""A request's stop strings, found in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class StopStrings:
    """Unlike `Markers`, this compiles no pattern, which would be slow and stay in `re`'s cache."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self.all = sorted(set(strings) - {""})
        self._longest = max(map(len, self.all), default=0)

    def find(self, text: str, new_from: int) -> tuple[int, str] | None:
        """The first that ends in `text[new_from:]`, and its start. The longest wins a tie."""
        found = [
            (start, string)
            for string in self.all
            if (start := text.find(string, max(new_from - len(string) + 1, 0))) >= 0
        ]
        return min(found, key=lambda each: (each[0], -len(each[1])), default=None)

    def undecided(self, text: str) -> int:
        """Where the tail that may yet become a stop string begins; `len(text)` if there is none."""
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            tail = text[start:]
            following = bisect_right(self.all, tail)
            if following < len(self.all) and self.all[following].startswith(tail):
                return start
        return len(text)
