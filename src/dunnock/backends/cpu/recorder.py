"""`Ops` that record kernel calls instead of computing."""

from dataclasses import dataclass, field, replace

import numpy as np

from dunnock.backends.cpu.inputs import SPARE_PARTIALS, StepInputs
from dunnock.backends.cpu.jit.isa import CACHE_LINE
from dunnock.backends.cpu.kernels.attention import Attend, MergeSpans
from dunnock.backends.cpu.kernels.cache import STORE_GROUP, HeadCache, StoreHeads
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.microkernels import WIDEST_INPUT, DotFloat32, MicroKernel
from dunnock.backends.cpu.kernels.recurrent import CONV_COLUMNS, CausalConv
from dunnock.backends.cpu.kernels.rows import ROW_GROUP, Embed, Function, MapRows
from dunnock.backends.cpu.memory import CpuMemory, delta_kernel
from dunnock.backends.cpu.plan import Argument, Buffer, LateAddress, Launch, PlannedKernel
from dunnock.backends.cpu.weights import PackedMatrix, PackedWeights
from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Capacity
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.ops import Activation, Convolution, DeltaRule, Heads, Index, Linear, Norm

_WIDEST_PANEL = 128  # rows; a matmul writes whole panels
_UNLIMITED = 1 << 31


def stride_of(width: int) -> int:
    """Bytes between rows of floats. The extra line keeps a column out of a single cache set."""
    return 4 * ceil_div(width, _WIDEST_PANEL) * _WIDEST_PANEL + CACHE_LINE


@dataclass(eq=False)
class LazyRows:
    """`function` of the rows in `source`, computed only when something reads it.

    That is how a norm or an activation is fused with quantizing the next matmul's inputs.
    """

    count: np.ndarray  # int32 [1]
    width: int
    source: Buffer
    stride: int  # of `source`, and of `other`
    function: Function = "copy"
    other: Buffer | None = None
    parameters: Floats | None = None
    first_column: int = 0
    gathered: np.ndarray | None = None  # int32: rows of `source`
    stored_as: dict[MicroKernel, tuple[Buffer, int]] = field(default_factory=dict)  # with strides

    @property
    def is_stored(self) -> bool:
        whole = self.gathered is None and not self.first_column
        return self.function == "copy" and whole and self.stride == stride_of(self.width)


class Recorder:
    def __init__(
        self, weights: PackedWeights, capacity: Capacity, inputs: StepInputs, memory: CpuMemory
    ) -> None:
        self.launches: list[Launch] = []
        self._weights, self._capacity = weights, capacity
        self._inputs, self._memory = inputs, memory
        self._isa, self._floats = weights.isa, DotFloat32(weights.isa)

    def embed(self, table: Tensor, index: Index) -> LazyRows:
        matrix, memory = self._weights[table]
        out = self._rows(self._inputs.every.count, table.columns)
        self._launch(
            ("embed", out.count, 1, 1),
            Embed(matrix.layout, matrix.panel_rows, matrix.planes),
            ids=getattr(self._inputs, index),
            weights=memory,
            panels=matrix.panels,
            blocks=matrix.blocks,
            out=out.source,
            out_stride=out.stride,
        )
        return out

    def norm(self, x: LazyRows, norm: Norm) -> LazyRows:
        function: Function = "layer_norm" if norm.centered else "rms_norm"
        parameters = np.pad(_norm_parameters(norm, SLICE), (0, 2 * (WIDEST_INPUT - SLICE)))
        return replace(self._plain(x), function=function, parameters=parameters)

    def activate(
        self, x: LazyRows, activation: Activation, times: LazyRows | None = None
    ) -> LazyRows:
        x = self._plain(x)
        return replace(x, function=activation, other=self.stored(times) if times else None)

    def add(self, x: LazyRows, y: LazyRows) -> LazyRows:
        return replace(self._plain(x), function="add", other=self.stored(y))

    def scale(self, x: LazyRows, factor: float) -> LazyRows:
        return replace(self._plain(x), function="scale", parameters=np.array([factor], np.float32))

    def columns(self, x: LazyRows, start: int, stop: int) -> LazyRows:
        return replace(self._plain(x), width=stop - start, first_column=start)

    def outputs(self, x: LazyRows) -> LazyRows:
        count, gathered = self._inputs.wanted.count, self._inputs.outputs
        return x if x.count is count else replace(x, count=count, gathered=gathered, stored_as={})

    def linear(self, x: LazyRows, linear: Linear, residual: LazyRows | None = None) -> LazyRows:
        out = self._rows(x.count, linear.weight.rows)
        self.multiply(x, linear, out.source, self.stored(residual) if residual else None)
        return out

    def multiply(
        self, x: LazyRows, linear: Linear, out: Buffer | LateAddress, residual: Buffer | None = None
    ) -> None:
        matrix, memory = self._weights[linear.weight]
        matmul, weight = self._weights.matmul(matrix.layout), matrix.tensor
        label = f"{weight.kind} {weight.rows}x{weight.columns}"
        inputs, input_stride = self._inputs_for(x, matmul.micro)
        self._launch(
            (label, x.count, matmul.micro.token_group, matrix.panels),
            matmul,
            matrix,
            tokens=x.count,
            weights=memory,
            panels=matrix.panels,
            blocks=matrix.blocks,
            inputs=inputs,
            input_stride=input_stride,
            bias=None if linear.bias is None else _padded(linear.bias, _WIDEST_PANEL),
            residual=residual,
            out=out,
            out_stride=stride_of(weight.rows),
        )

    def attention(
        self, queries: LazyRows, keys: LazyRows | None, values: LazyRows | None, heads: Heads
    ) -> LazyRows:
        inputs, group = self._inputs, heads.count // heads.kv_count
        cache = HeadCache(self._isa, heads.size, self._capacity.kv_type)
        pages, owner = self._memory.attention[heads]
        table, token_pages = inputs.tables[pages]
        querying = inputs.every if queries.count is inputs.every.count else inputs.wanted
        rotated = Buffer(self._capacity.tokens * 4 * queries.width)
        common: dict[str, Argument] = {"cache": pages.share(owner), "page_stride": pages.stride}

        norms = heads.query_norm, heads.key_norm, heads.value_norm
        unused = Norm(np.ones(heads.size, np.float32), 0.0)
        parameters = [_norm_parameters(norm or unused, heads.size) for norm in norms]
        pairs = len(heads.rope.frequencies) if heads.rope else 0
        for rows in dict.fromkeys([inputs.every if keys else querying, querying]):
            stores, rotates = rows is inputs.every, rows is querying
            self._launch(
                ("rope and kv store", rows.count, STORE_GROUP, heads.kv_count),
                StoreHeads(cache, pairs, tuple(norm.centered if norm else None for norm in norms)),
                **common,
                tokens=rows.count,
                positions=rows.positions,
                pages=token_pages,
                queries=self.stored(queries) if rotates else None,
                query_stride=stride_of(queries.width),
                keys=self.stored(keys) if keys and stores else None,
                values=self.stored(values) if values and stores else None,
                kv_stride=stride_of(heads.kv_count * heads.size),
                group=group * rotates,
                parameters=np.concatenate([[heads.scale], *parameters], dtype=np.float32),
                query_scales=None if heads.query_scales is None else _padded(heads.query_scales, 1),
                rope=inputs.rope_tables[heads.rope] if heads.rope else None,
                out=rotated,
            )

        bias, horizon = heads.distance_bias, (heads.window or _UNLIMITED) - 1
        attend = Attend(cache, group, biased=bias is not None, score_cap=heads.score_cap)
        out = self._rows(queries.count, queries.width)
        results: dict[str, Argument] = {
            "split_partials": Buffer(SPARE_PARTIALS * heads.count * attend.partials.nbytes),
            "out": out.source,
            "out_stride": out.stride,
        }
        self._launch(
            ("attention", querying.tasks.count, 1, heads.kv_count),
            attend,
            **common,
            **results,
            tokens=querying.count,
            rotated=rotated,
            task_count=querying.tasks.count,
            tasks=querying.tasks.values,
            table=table,
            kv_heads=heads.kv_count,
            behind=horizon,
            ahead=0 if heads.causal else horizon,
            bias=None if bias is None else _pad_edges(bias),
            reach=None if bias is None else bias.shape[1] // 2,
        )
        self._launch(
            ("merge spans", querying.merges.count, 1, heads.count),
            MergeSpans(attend.partials),
            **results,
            merges=querying.merges.values,
            heads=heads.count,
        )
        return out

    def convolve(self, x: LazyRows, convolution: Convolution) -> LazyRows:
        segments, out = self._inputs.segments, self._rows(x.count, x.width)
        bias = np.zeros(x.width, np.float32) if convolution.bias is None else convolution.bias
        self._launch(
            ("convolve", segments.count, 1, ceil_div(x.width, CONV_COLUMNS)),
            CausalConv(self._isa, len(convolution.weight), convolution.activation),
            segment_count=segments.count,
            segments=segments.values,
            x=self.stored(x),
            width=x.width,
            weights=_interleave([*convolution.weight, bias], SLICE),
            states=self._memory.states[convolution],
            slot_stride=self._memory.slot_stride,
            out=out.source,
            stride=out.stride,
        )
        return out

    def delta(
        self, x: LazyRows, decays: LazyRows, strengths: LazyRows, rule: DeltaRule
    ) -> LazyRows:
        segments, out = self._inputs.segments, self._rows(x.count, rule.count * rule.value_size)
        self._launch(
            ("delta rule", segments.count, 1, rule.count),
            delta_kernel(rule, self._isa),
            segment_count=segments.count,
            segments=segments.values,
            x=self.stored(x),
            stride=stride_of(x.width),
            decays=self.stored(decays),
            strengths=self.stored(strengths),
            gate_stride=stride_of(rule.count),
            heads=rule.count,
            key_heads=rule.key_count,
            gates=_interleave([rule.rates, rule.decay_bias], 1),
            norm=_norm_parameters(rule.norm, rule.value_size),
            states=self._memory.states[rule],
            journals=self._memory.journals[rule],
            slot_stride=self._memory.slot_stride,
            out=out.source,
            out_stride=out.stride,
        )
        return out

    def stored(self, x: LazyRows) -> Buffer:
        """`x` as floats, `stride_of` its width apart. Columns past its width hold anything."""
        return x.source if x.is_stored else self._inputs_for(x, self._floats)[0]

    def _inputs_for(self, x: LazyRows, micro: MicroKernel) -> tuple[Buffer, int]:
        """`x` as the inputs of `micro`, and the stride of its rows."""
        if micro == self._floats and x.is_stored and x.width % SLICE == 0:
            return x.source, x.stride
        if micro not in x.stored_as:
            size = ceil_div(x.width, micro.input_columns) * micro.stored_size
            lines = size // CACHE_LINE + 1 | 1  # an odd number spreads a column over the cache sets
            stride = stride_of(x.width) if micro == self._floats else lines * CACHE_LINE
            x.stored_as[micro] = Buffer(self._capacity.tokens * stride), stride
            self._launch(
                (x.function, x.count, ROW_GROUP, 1),
                MapRows(micro, x.function, gated=x.other is not None),
                tokens=x.count,
                sources=x.gathered,
                x=x.source,
                offset=4 * x.first_column,
                other=x.other,
                stride=x.stride,
                width=x.width,
                parameters=x.parameters,
                out=x.stored_as[micro][0],
                out_stride=stride,
            )
        return x.stored_as[micro]

    def _rows(self, count: np.ndarray, width: int) -> LazyRows:
        stride = stride_of(width)
        return LazyRows(count, width, Buffer(self._capacity.tokens * stride), stride)

    def _plain(self, x: LazyRows) -> LazyRows:
        """`x`, computed and stored, so that another function can be applied to it."""
        return LazyRows(x.count, x.width, self.stored(x), stride_of(x.width))

    def _launch(
        self,
        work: tuple[str, np.ndarray, int, int],
        kernel: PlannedKernel,
        matrix: PackedMatrix | None = None,
        /,
        **arguments: Argument,
    ) -> None:
        label, count, per_item, times = work
        self.launches.append(Launch(label, kernel, arguments, count, per_item, times, matrix))


def _padded(values: Floats, multiple: int) -> Floats:
    out = np.zeros(ceil_div(len(values), multiple) * multiple, np.float32)
    out[: len(values)] = values
    return out


def _pad_edges(bias: Floats) -> Floats:
    """Repeat the ends, so that a page's biases are adjacent at any distance."""
    padding = (0, 0), (PAGE_TOKENS, PAGE_TOKENS)
    return np.ascontiguousarray(np.pad(bias, padding, mode="edge"), np.float32)


def _interleave(arrays: list[Floats], run: int) -> Floats:
    """Take `run` values from each array in turn, with zeros past their ends."""
    return np.stack([_padded(values, run).reshape(-1, run) for values in arrays], axis=1).ravel()


def _norm_parameters(norm: Norm, run: int) -> Floats:
    """Epsilon, then weights and biases, interleaved in runs of `run`."""
    bias = np.zeros_like(norm.weight) if norm.bias is None else norm.bias
    return np.concatenate([[norm.epsilon], _interleave([norm.weight, bias], run)], dtype=np.float32)
