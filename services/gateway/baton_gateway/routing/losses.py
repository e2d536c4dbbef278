"""How many workers a reply may lose, given that its request may be what kills them."""

from dataclasses import dataclass

_IN_A_ROW = 2


@dataclass(slots=True)
class WorkerLosses:
    max_failovers: int
    running: int = 0  # workers that were lost while they ran the request
    since_last_token: int = 0  # the latest of those
    # Workers that were lost between the call and its acceptance. Most were dead already, so they
    # do not use up the failovers.
    unaccepted: int = 0

    @property
    def total(self) -> int:
        return self.running + self.unaccepted

    @property
    def are_too_many(self) -> bool:
        in_a_row = max(self.since_last_token, self.unaccepted)
        return self.running > self.max_failovers or in_a_row >= _IN_A_ROW

    def count(self, *, was_accepted: bool) -> None:
        if was_accepted:
            self.running += 1
            self.since_last_token += 1
        else:
            self.unaccepted += 1

    def note_progress(self) -> None:
        self.since_last_token = 0
