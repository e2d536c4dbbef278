import pytest

from baton_engine.handoff.pairs import SendingEnd


@pytest.fixture
def held_chunks():
    """Chunks wait in this list, each with its sending end, until `release` is called."""

    class Held(list):
        def holds(self, end):
            return True

        def release(self):
            self.holds = lambda end: False
            while self:
                send(*self.pop(0))

    def hold_or_send(end, chunk):
        return held.append((end, chunk)) if held.holds(end) else send(end, chunk)

    held, send = Held(), SendingEnd.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("baton_decode.peers.IDLE_SECONDS", 1000)
        patch.setattr(SendingEnd, "send", hold_or_send)
        yield held
