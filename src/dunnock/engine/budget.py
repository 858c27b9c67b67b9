"""How many prompt tokens a step may take, from how long steps have been taking."""

# A step lasts about this long at most. Streams wait it out between two tokens, and with no
# streams it is still the time that a cancellation or a new request waits.
_SECONDS_BESIDE_STREAMS = 0.1
_SECONDS_ALONE = 1.0
# Every step reads all the weights. With fewer tokens than this, that read is most of the cost.
_FEWEST_TOKENS = 32


def step_seconds(*, streams: bool) -> float:
    return _SECONDS_BESIDE_STREAMS if streams else _SECONDS_ALONE


class Budget:
    def __init__(self) -> None:
        self._seconds_per_token: float | None = None

    def prompt_tokens(self, most: int, *, streams: bool) -> int:
        if self._seconds_per_token is None:
            return min(most, _FEWEST_TOKENS) if streams else most
        seconds = step_seconds(streams=streams)
        fitting = int(seconds / self._seconds_per_token) // _FEWEST_TOKENS * _FEWEST_TOKENS
        return min(most, max(fitting, _FEWEST_TOKENS))

    def record(self, tokens: int, seconds: float) -> None:
        """Learn from a step. A slowdown, as deep in a long prompt, is believed at once."""
        if tokens >= _FEWEST_TOKENS and seconds > 0:
            measured = seconds / tokens
            known = self._seconds_per_token or measured
            self._seconds_per_token = max(measured, (known + measured) / 2)
