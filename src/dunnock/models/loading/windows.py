"""The rules by which families choose their sliding-window layers.

A rule takes the settings and the number of layers, and tells for each layer whether it slides. A
file that lists its layers overrides the rule.
"""

from collections.abc import Callable

from dunnock.models.loading.rope import LAYER_TYPES
from dunnock.models.loading.settings import ModelSettings

WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"
SlidingRule = Callable[[ModelSettings, int], list[bool]]


def all_layers(settings: ModelSettings, depth: int) -> list[bool]:
    return _listed(settings, [True] * depth)


def no_layers(settings: ModelSettings, depth: int) -> list[bool]:
    """transformers ignores a window in config.json. One in a GGUF holds for all layers."""
    return _listed(settings, [True] * depth, enabled=settings.from_gguf)


def late_layers(settings: ModelSettings, depth: int) -> list[bool]:
    """Qwen's rule. Every config names a window, and few switch it on."""
    if not settings.switch("use_sliding_window"):
        return no_layers(settings, depth)
    first = settings.count("max_window_layers", 28, least=0)
    return _listed(settings, [index >= first for index in range(depth)])


def all_but_one_in(usual_period: int, place: int) -> SlidingRule:
    """In each period of layers, the one at the index `place` has full attention."""

    def rule(settings: ModelSettings, depth: int) -> list[bool]:
        is_listed = isinstance(settings.get(PATTERN), list)
        period = usual_period if is_listed else settings.count(PATTERN, usual_period)
        return _listed(settings, [index % period != place % period for index in range(depth)])

    return rule


def _listed(settings: ModelSettings, usual: list[bool], enabled: bool = True) -> list[bool]:
    enabled = bool(settings.get(WINDOW)) and enabled
    sliding = [enabled and slides for slides in usual]
    key = PATTERN if settings.from_gguf else "layer_types"
    if settings.from_gguf:
        sliding = settings.flags(key, sliding) if type(settings.get(key)) is not int else sliding
    elif (types := settings.get(key)) is not None:
        if not isinstance(types, list) or any(kind not in LAYER_TYPES for kind in types):
            raise settings.unsupported(key)
        sliding = [kind == LAYER_TYPES[True] for kind in types]
    if len(sliding) != len(usual) or (any(sliding) and not enabled):
        expected = f"a list of {len(usual)} layers, which slide only if a window is set"
        raise settings.bad(key, expected)
    return sliding
