"""Ollama's options, from a request or a model's parameters, as sampling settings."""

from collections.abc import Mapping
from typing import Any

_SAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
OPTIONS = (*_SAME, "repeat_penalty", "repeat_last_n", "seed", "num_predict", "stop")
NO_LIMIT = 2**63 - 1


def sampling_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `SamplingParams`, which checks them. None means that one is not set."""
    given = {name: _whole(options.get(name)) for name in OPTIONS}
    seed, most, stop = given["seed"], given["num_predict"], given["stop"]
    penalty = given["repeat_penalty"]
    return {name: given[name] for name in _SAME} | {
        "repetition_penalty": 1 if 0 in (given["repeat_last_n"], penalty) else penalty,
        "seed": None if seed == -1 else seed,
        "max_tokens": NO_LIMIT if type(most) is int and most <= 0 else most,
        "stop": [each for each in stop if each != ""] if isinstance(stop, list) else stop or None,
    }


def _whole(value: object) -> object:
    return int(value) if type(value) is float and value.is_integer() else value
