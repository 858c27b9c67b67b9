"""`Ops` that record kernel calls instead of computing."""

from dataclasses import dataclass, field

import numpy as np

from dunnock.backends.cpu.inputs import SLOTS, StepInputs
from dunnock.backends.cpu.kernels.arithmetic import Arithmetic, FloatArithmetic
from dunnock.backends.cpu.kernels.attention import Attend, MergeSpans
from dunnock.backends.cpu.kernels.cache import STORE_GROUP, HeadCache, StoreHeads
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.product import LINE, TOKEN_GROUP
from dunnock.backends.cpu.kernels.rows import ROW_GROUP, Function, LookUp, MapRows
from dunnock.backends.cpu.pages import Pages
from dunnock.backends.cpu.plan import Argument, Buffer, Late, Launch
from dunnock.backends.cpu.weights import Weights
from dunnock.core.executor import PAGE_TOKENS, Capacity
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.ops import Activation, Heads, Index, Linear, Norm

_WIDEST_PANEL = 64  # rows; a product writes whole panels
_UNLIMITED = 1 << 31


def stride_of(width: int) -> int:
    """Bytes between rows of floats. The extra line keeps a column out of a single cache set."""
    return 4 * -(-width // _WIDEST_PANEL) * _WIDEST_PANEL + LINE


@dataclass(eq=False)
class Rows:
    """`function` of the rows in `source`, computed only in the forms that someone asks for.

    That is how a norm or an activation joins the rounding of the next product's inputs.
    """

    count: np.ndarray  # int32 [1]
    width: int
    source: Buffer
    function: Function = "copy"
    other: Buffer | None = None
    norm: Floats | None = None
    picked: np.ndarray | None = None  # int32: rows of `source`
    forms: dict[Arithmetic, tuple[Buffer, int]] = field(default_factory=dict)  # with strides

    @property
    def is_stored(self) -> bool:
        return self.function == "copy" and self.picked is None


class Recorder:
    def __init__(
        self, weights: Weights, capacity: Capacity, inputs: StepInputs, pages: Pages
    ) -> None:
        self.launches: list[Launch] = []
        self._weights, self._capacity, self._inputs, self._pages = weights, capacity, inputs, pages
        self._floats = FloatArithmetic(weights.isa)
        self._passing: dict[tuple[int, int], tuple[Heads, Pages]] = {}

    def embed(self, table: Tensor, index: Index) -> Rows:
        matrix, memory = self._weights[table]
        out = self._rows(self._inputs.token_count, table.columns)
        arguments: dict[str, Argument] = {
            "ids": getattr(self._inputs, index),
            "weights": memory,
            "blocks": matrix.blocks,
            "out": out.source,
            "out_stride": stride_of(out.width),
        }
        kernel = LookUp(matrix.layout, matrix.panel_rows)
        self.launches.append(Launch("look up", kernel, arguments, out.count))
        return out

    def norm(self, x: Rows, norm: Norm) -> Rows:
        function: Function = "layer_norm" if norm.centered else "rms_norm"
        return Rows(x.count, x.width, self.stored(x), function, norm=_norm_numbers(norm, SLICE))

    def activate(self, x: Rows, activation: Activation, times: Rows | None = None) -> Rows:
        other = self.stored(times) if times else None
        return Rows(x.count, x.width, self.stored(x), activation, other)

    def add(self, x: Rows, y: Rows) -> Rows:
        return Rows(x.count, x.width, self.stored(x), "add", self.stored(y))

    def outputs(self, x: Rows) -> Rows:
        return Rows(self._inputs.output_count, x.width, self.stored(x), picked=self._inputs.outputs)

    def linear(self, x: Rows, linear: Linear, residual: Rows | None = None) -> Rows:
        out = self._rows(x.count, linear.weight.rows)
        self.multiply(x, linear, out.source, self.stored(residual) if residual else None)
        return out

    def multiply(
        self, x: Rows, linear: Linear, out: Buffer | Late, residual: Buffer | None = None
    ) -> None:
        matrix, memory = self._weights[linear.weight]
        product = self._weights.product(matrix.layout)
        inputs, input_stride = self._form(x, product.arithmetic)
        arguments: dict[str, Argument] = {
            "tokens": x.count,
            "weights": memory,
            "panels": matrix.panels,
            "blocks": matrix.blocks,
            "inputs": inputs,
            "input_stride": input_stride,
            "bias": None if linear.bias is None else _padded(linear.bias, _WIDEST_PANEL),
            "residual": residual,
            "out": out,
            "out_stride": stride_of(linear.weight.rows),
        }
        weight = matrix.tensor
        label = f"{weight.kind} {weight.rows}x{weight.columns}"
        launch = Launch(label, product, arguments, x.count, TOKEN_GROUP, matrix.panels, weight)
        self.launches.append(launch)

    def attention(self, queries: Rows, keys: Rows, values: Rows, heads: Heads) -> Rows:
        inputs, group = self._inputs, heads.count // heads.kv_count
        cache = HeadCache(self._weights.isa, heads.size, self._capacity.kv_type)
        owner, pages = (heads, self._pages) if heads.causal else self._passing_pages(heads)
        common: dict[str, Argument] = {
            "tokens": inputs.token_count,
            "cache": pages.share(owner),
            "page_stride": pages.stride,
            "turned": Buffer(self._capacity.tokens * 4 * queries.width),
        }

        query_norm, key_norm = heads.query_norm, heads.key_norm
        pairs = len(heads.rope.frequencies) if heads.rope else 0
        centered = tuple(norm.centered if norm else None for norm in (query_norm, key_norm))
        no_norm = Norm(np.ones(heads.size, np.float32), 0.0)
        norms = [_norm_numbers(norm or no_norm, heads.size) for norm in (query_norm, key_norm)]
        arguments: dict[str, Argument] = {
            **common,
            "positions": inputs.positions,
            "pages": inputs.token_pages,
            "queries": self.stored(queries),
            "query_stride": stride_of(queries.width),
            "keys": self.stored(keys),
            "values": self.stored(values),
            "kv_stride": stride_of(keys.width),
            "group": group,
            "numbers": np.concatenate([[heads.scale], *norms], dtype=np.float32),
            "rope": inputs.rope_tables[heads.rope] if heads.rope else None,
        }
        store = StoreHeads(cache, pairs, centered)
        self.launches.append(Launch("store heads", store, arguments, queries.count, STORE_GROUP, heads.kv_count))

        bias, sight = heads.distance_bias, (heads.window or _UNLIMITED) - 1
        attend = Attend(cache, group, biased=bias is not None)
        out = self._rows(queries.count, queries.width)
        results: dict[str, Argument] = {
            "slots": Buffer(SLOTS * heads.count * attend.partials.nbytes),
            "out": out.source,
            "out_stride": stride_of(out.width),
        }
        arguments = {
            **common,
            **results,
            "task_count": inputs.task_count,
            "tasks": inputs.tasks,
            "table": inputs.table,
            "kv_heads": heads.kv_count,
            "behind": sight,
            "ahead": 0 if heads.causal else sight,
            "bias": None if bias is None else _edged(bias),
            "reach": None if bias is None else bias.shape[1] // 2,
        }
        self.launches.append(Launch("attend", attend, arguments, inputs.task_count, times=heads.kv_count))
        arguments = {**results, "merges": inputs.merges, "heads": heads.count}
        merge = MergeSpans(attend.partials)
        self.launches.append(Launch("merge spans", merge, arguments, inputs.merge_count, times=heads.count))
        return out

    def stored(self, x: Rows) -> Buffer:
        """`x` as floats, `stride_of` its width apart. Columns past its width hold anything."""
        return x.source if x.is_stored else self._form(x, self._floats)[0]

    def _form(self, x: Rows, arithmetic: Arithmetic) -> tuple[Buffer, int]:
        stride = stride_of(x.width)
        if arithmetic == self._floats and x.is_stored and x.width % SLICE == 0:
            return x.source, stride
        if arithmetic not in x.forms:
            size = -(-x.width // SLICE) * arithmetic.input_size
            out_stride = stride if arithmetic == self._floats else (size // LINE + 1 | 1) * LINE
            out = Buffer(self._capacity.tokens * out_stride)
            arguments: dict[str, Argument] = {
                "tokens": x.count,
                "sources": x.picked,
                "x": x.source,
                "other": x.other,
                "stride": stride,
                "width": x.width,
                "norm": x.norm,
                "out": out,
                "out_stride": out_stride,
            }
            kernel = MapRows(arithmetic, x.function, gated=x.other is not None)
            self.launches.append(Launch(x.function, kernel, arguments, x.count, ROW_GROUP))
            x.forms[arithmetic] = out, out_stride
        return x.forms[arithmetic]

    def _rows(self, count: np.ndarray, width: int) -> Rows:
        return Rows(count, width, Buffer(self._capacity.tokens * stride_of(width)))

    def _passing_pages(self, heads: Heads) -> tuple[Heads, Pages]:
        """Layers that keep nothing take turns on one set of pages."""
        shape = (heads.kv_count, heads.size)
        if shape not in self._passing:
            count = self._inputs.passing_pages
            self._passing[shape] = heads, Pages([heads], count, self._capacity.kv_type)
        return self._passing[shape]


def _padded(values: Floats, multiple: int) -> Floats:
    out = np.zeros(-(-len(values) // multiple) * multiple, np.float32)
    out[: len(values)] = values
    return out


def _edged(bias: Floats) -> Floats:
    """Repeats the ends, so that a page's biases are adjacent at any distance."""
    padding = (0, 0), (PAGE_TOKENS, PAGE_TOKENS)
    return np.ascontiguousarray(np.pad(bias, padding, mode="edge"), np.float32)


def _norm_numbers(norm: Norm, run: int) -> Floats:
    """Epsilon, then weights and biases in turn, `run` of each."""
    bias = np.zeros_like(norm.weight) if norm.bias is None else norm.bias
    runs = [_padded(values, run).reshape(-1, run) for values in (norm.weight, bias)]
    return np.concatenate([[norm.epsilon], np.stack(runs, axis=1).ravel()], dtype=np.float32)
