"""What a user asked the quantizer for, checked before any model is fetched."""

from dataclasses import dataclass
from pathlib import Path

from dunnock.checks import bad_param, whole
from dunnock.core.loaded import MOST_THREADS
from dunnock.errors import InvalidRequest
from dunnock.export.blocks.grids import GRIDS
from dunnock.export.calibration.text import DEFAULT_TOKENS, FEWEST_TOKENS, read_text
from dunnock.export.imatrix import Importance, read_imatrix
from dunnock.export.mixes import ALIASES, MIXES, UNIFORM_TYPES, main_kind
from dunnock.machine import default_threads

FILE_TYPES = UNIFORM_TYPES | MIXES


@dataclass(frozen=True)
class Recipe:
    kind: str  # one of `FILE_TYPES`
    pure: bool
    threads: int
    importance: Importance | None
    text: str | None  # for calibration
    tokens: int  # the most of that text to use

    @property
    def is_calibrated(self) -> bool:
        return self.text is not None or self.importance is not None

    @property
    def searches(self) -> bool:
        """Whether scales are searched for, and some matrices get more bits than others."""
        return self.kind in MIXES or self.is_calibrated


def read_recipe(
    kind: str,
    out: Path,
    *,
    calibration: Path | None = None,
    calibration_tokens: int | None = None,
    imatrix: Path | None = None,
    pure: bool = False,
    threads: int | None = None,
) -> Recipe:
    if (name := ALIASES.get(kind.upper(), kind.upper())) not in FILE_TYPES:
        raise InvalidRequest(
            f"cannot write the type {kind!r}; choose from {', '.join(FILE_TYPES)}", param="type"
        )
    if calibration and imatrix:
        raise InvalidRequest(
            "give --calibration or --imatrix, not both; a text gives the better model",
            param="imatrix",
        )
    if given := calibration or imatrix:
        flag = "calibration" if calibration else "imatrix"
        if main_kind(name) not in GRIDS:
            usable = ", ".join(each for each in FILE_TYPES if main_kind(each) in GRIDS)
            raise InvalidRequest(
                f"--{flag} does not apply to {name}; leave it out, or choose from {usable}",
                param=flag,
            )
        if out.exists() and given.exists() and out.samefile(given):
            raise InvalidRequest(f"{out} is the file for --{flag}; choose another", param="out")
    if pure and name == "MXFP4_MOE":
        raise InvalidRequest("MXFP4_MOE is always a mix with Q8_0; leave out --pure", param="pure")
    tokens = DEFAULT_TOKENS
    if calibration_tokens is not None:
        param = "calibration_tokens"
        if not calibration:
            raise InvalidRequest("--calibration-tokens needs --calibration TEXT_FILE", param=param)
        tokens = whole(param, calibration_tokens, FEWEST_TOKENS, None, bad_param(param))
    threads = default_threads() if threads is None else threads
    return Recipe(
        name,
        pure,
        whole("threads", threads, 1, MOST_THREADS, bad_param("threads")),
        read_imatrix(imatrix) if imatrix else None,
        read_text(calibration) if calibration else None,
        tokens,
    )
