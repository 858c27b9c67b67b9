"""Which layers see only nearby tokens, and how near."""

from collections.abc import Sequence

from dunnock.models.loading.rope import LAYER_TYPES
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant

_WINDOW = "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"


def sliding_from(settings: Settings, depth: int, first: int | None) -> list[bool]:
    """Layers slide from the `first` on, or with None never, unless the file lists them."""
    if settings.from_gguf:
        return _listed(settings, [True] * depth)
    return _listed(settings, [i >= (first or 0) for i in range(depth)], first is not None)


def sliding_except(settings: Settings, depth: int, period: int, place: int) -> list[bool]:
    """Layers slide but for the one at `place` in each period, unless the file lists them."""
    key = settings.name(_PATTERN)
    if not isinstance(settings.stored.get(key), list):
        period = settings.stored.count(key, period)
    return _listed(settings, [index % period != place % period for index in range(depth)])


def _listed(settings: Settings, usual: list[bool], enabled: bool = True) -> list[bool]:
    stored = settings.stored
    enabled = bool(stored.get(settings.name(_WINDOW))) and enabled
    sliding = [enabled and slides for slides in usual]
    key = _PATTERN if settings.from_gguf else "layer_types"
    if settings.from_gguf:
        sliding = stored.flags(key, sliding) if type(stored.get(key)) is not int else sliding
    elif (types := stored.get(key)) is not None:
        if not isinstance(types, list) or any(kind not in LAYER_TYPES for kind in types):
            raise stored.unsupported(key)
        sliding = [kind == LAYER_TYPES[True] for kind in types]
    if len(sliding) != len(usual) or (any(sliding) and not enabled):
        raise stored.bad(key, f"a list of {len(usual)} layers, which slide only if a window is set")
    return sliding


def read_window(
    settings: Settings, variant: Variant, sliding: Sequence[bool], length: int
) -> int | None:
    """`Heads.window` for the layers that slide. One that hides nothing is None."""
    native = variant.slides or bool(variant.rope and variant.rope.local)
    if not any(sliding) and not (native and settings.stored.get(settings.name(_WINDOW))):
        return None
    window = settings.count(_WINDOW)
    if native or not all(sliding):
        settings.exported[_PATTERN] = list(sliding)
    if not variant.causal:
        window = window // 2 + 1  # files give the span of both sides
    if window >= length:
        return None
    if not native:
        settings.ours_alone.add(_WINDOW)
    return window
