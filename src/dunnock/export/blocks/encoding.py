"""Rounds rows to a block type, with the scales that give the least weighted squared error."""

from collections.abc import Iterable

import numpy as np

from dunnock.backends.cpu.jit.compiler import load
from dunnock.backends.cpu.jit.isa import choose
from dunnock.checks import ceil_div
from dunnock.export.blocks.grids import GRIDS, SUPERBLOCK, Grid
from dunnock.export.blocks.kernels import FitScales, Launcher, RoundBlocks
from dunnock.export.blocks.packing import Rounded, pack
from dunnock.formats.tensor import Bytes, Floats

_LANES = 16  # the most of any instruction set
# Least squares alone shrinks a block's largest weights, and those count for more than their share.
_EMPHASIS = 1.0
_GUESS_RANGE = 1 / 4, 32  # of a guessed importance, beside the median column's
_LEAST_IMPORTANCE = 1e-6  # of the mean, so that a column that never fired still gets rounded


def encode(rows: Floats, kind: str, importance: Floats | None = None) -> Bytes:
    """[rows, columns] -> [rows, row bytes]. `importance` is each column's mean squared input."""
    grid, values = GRIDS[kind], transposed(rows)
    values = values.reshape(-1, grid.size, values.shape[1])
    if importance is None or not importance.any():
        importance = _guessed(rows)
    weights = _normalized(importance)
    scales = fit_scales(values, grid, weights, _EMPHASIS)
    rounded = Rounded(np.empty(values.shape, np.int8), scales, choose_units(scales, grid))
    Launcher(RoundBlocks(choose(), grid, _EMPHASIS, feeds_back=False))(
        values, importance=weights, feedback=weights, **vars(rounded)
    )
    return pack(rounded, kind)[: len(rows)]


def compile_kernels(kinds: Iterable[str], *, feeds_back: bool) -> None:
    """Compile ahead what these types need, so that no worker waits for it."""
    isa, kernels = choose(), list[FitScales | RoundBlocks]()
    for grid in (GRIDS[kind] for kind in kinds):
        kernels += [FitScales(isa, grid, _EMPHASIS), RoundBlocks(isa, grid, _EMPHASIS, False)]
        if feeds_back:
            kernels += [FitScales(isa, grid, 0.0), RoundBlocks(isa, grid, 0.0, True)]
    load(kernels)


def transposed(rows: Floats) -> Floats:
    """[columns, rows], with rows of zeros added to fill the kernels' last vector."""
    values = np.zeros((rows.shape[1], ceil_div(len(rows), _LANES) * _LANES), np.float32)
    for start in range(0, len(rows), _LANES):  # NumPy's own transpose misses the cache
        part = rows[start : start + _LANES]
        values[:, start : start + len(part)] = part.T
    return values


def fit_scales(values: Floats, grid: Grid, importance: Floats, emphasis: float) -> Floats:
    scales = np.empty((2, len(values), values.shape[2]), np.float32)
    Launcher(FitScales(choose(), grid, emphasis))(values, importance=importance, scales=scales)
    return scales


def choose_units(scales: Floats, grid: Grid) -> Floats:
    """Units in which each superblock's largest scale and offset are the largest multiples."""
    if grid.multiples is None:
        return np.ones_like(scales)
    grouped = scales.reshape(2, -1, SUPERBLOCK // grid.size, scales.shape[2])
    low, high = grouped.min(axis=2), grouped.max(axis=2)
    units = np.where(high + low > 0, high, low) / max(grid.multiples, key=abs)
    halves = np.clip(units, -65504, 65504).astype(np.float16)
    # Small units are subnormal, and rounding one down by much would clip the largest scale.
    is_short = np.abs(halves) < 0.99 * np.abs(units)
    halves[is_short] = np.nextafter(halves, np.copysign(np.inf, halves))[is_short]
    return np.repeat(halves.astype(np.float32), grouped.shape[2], axis=1)


def _guessed(rows: Floats) -> Floats:
    """Importance without any data: training leaves small weights in a column with large inputs."""
    energy = np.einsum("ij,ij->j", rows, rows).astype(np.float64) + 1e-30
    trust = len(rows) / (len(rows) + 32)  # since a few rows differ by chance
    guess: Floats = np.clip((np.median(energy) / energy) ** trust, *_GUESS_RANGE).astype(np.float32)
    return guess


def _normalized(importance: Floats) -> Floats:
    shares: Floats = (importance / importance.mean(dtype=np.float64)).astype(np.float32)
    return np.maximum(shares, np.float32(_LEAST_IMPORTANCE))
