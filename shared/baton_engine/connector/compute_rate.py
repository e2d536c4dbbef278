"""How long computing would take, which is the most that a request waits for a disk."""

_TIMED_TOKENS = 32  # a step with fewer prompt tokens is mostly something else
_SMOOTHING = 0.25


class ComputeRate:
    def __init__(self, *, on_gpu: bool) -> None:
        self._assumed = 50e-6 if on_gpu else 1e-3  # seconds for a prompt token
        self._measured: float | None = None

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= _TIMED_TOKENS:
            latest = seconds / tokens
            known = self._measured or latest
            self._measured = known + _SMOOTHING * (latest - known)

    def seconds_for(self, tokens: int) -> float:
        return tokens * (self._measured or self._assumed)
