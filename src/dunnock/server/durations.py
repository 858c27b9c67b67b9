"""How long a model stays loaded, as Ollama's clients write it."""

import math
import re
from contextlib import suppress

from dunnock.checks import must_be

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]+\.?[0-9]*|\.[0-9]+)({'|'.join(_UNITS)})")
_FOR_EVER = 10**9  # seconds


def seconds_of(name: str, value: object) -> float:
    """From a number of seconds, or a text such as 1h30m. A negative one is infinite."""
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = max(-1, min(value, _FOR_EVER))
    elif isinstance(value, str) and len(text := "".join(value.lower().split())) < 64:
        with suppress(ValueError):
            seconds = float(text)
        if not _PART.sub("", text.lstrip("+-")) and (parts := _PART.findall(text)):
            seconds = sum(float(count) * _UNITS[unit] for count, unit in parts)
            seconds *= -1 if text.startswith("-") else 1
    if math.isnan(seconds):
        raise must_be(name, "a number of seconds or a time such as 10m; -1 is for ever", value)
    return seconds if 0 <= seconds < _FOR_EVER else math.inf
