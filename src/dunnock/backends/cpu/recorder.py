"""`Ops` that record kernel calls instead of computing."""

from dataclasses import dataclass, field, replace

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.attention_tasks import SPARE_PARTIALS
from dunnock.backends.cpu.inputs import StepInputs
from dunnock.backends.cpu.jit.isa import CACHE_LINE
from dunnock.backends.cpu.kernels.attention import Attend, MergeSpans
from dunnock.backends.cpu.kernels.experts import ChooseExperts, ExpertTask, SortChoices, SumExperts
from dunnock.backends.cpu.kernels.heads import STORE_GROUP, StoreHeads
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.matmul import GroupedMatmul
from dunnock.backends.cpu.kernels.microkernels import WIDEST_INPUT, DotFloat32, MicroKernel
from dunnock.backends.cpu.kernels.recurrent import CONV_COLUMNS, CausalConv
from dunnock.backends.cpu.kernels.rows import (
    ROW_GROUP,
    Embed,
    Function,
    HadamardTransform,
    MapRows,
    SpliceRows,
)
from dunnock.backends.cpu.memory import CpuMemory, head_cache, recurrence_kernel
from dunnock.backends.cpu.plan import Argument, Buffer, LateAddress, Launch, PlannedKernel
from dunnock.backends.cpu.weights import PackedMatrix, PackedWeights
from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Capacity
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Experts,
    Hadamard,
    Heads,
    Index,
    Linear,
    Norm,
    Recurrence,
    StateSpace,
)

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
    stride: int  # of `source`
    function: Function = "copy"
    other: Buffer | None = None  # stored rows of `width`
    broadcast: bool = False  # `source` has one column
    per_token: int = 1  # rows
    parameters: Floats | None = None
    first_column: int = 0
    gathered: np.ndarray | None = None  # int32: rows of `source`
    stored_as: dict[MicroKernel, tuple[Buffer, int]] = field(default_factory=dict)  # with strides
    rotated: dict[Hadamard, "LazyRows"] = field(default_factory=dict)

    @property
    def is_stored(self) -> bool:
        whole = self.gathered is None and not self.first_column
        return self.function == "copy" and whole and self.stride == stride_of(self.width)


@dataclass(frozen=True)
class _Choices:
    """The experts that a step's tokens chose in one layer, as `kernels.experts` describes them."""

    active: int
    weights: Buffer
    rows: Buffer
    sources: Buffer
    row_count: np.ndarray
    tasks: Buffer
    task_count: np.ndarray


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

    def given(self, start: int, stop: int) -> LazyRows:
        return self.splice(self._rows(self._inputs.every.count, stop - start), start, False)

    def splice(self, x: LazyRows, start: int, adds: bool) -> LazyRows:
        inputs, out = self._inputs, self._plain(x)
        self._launch(
            ("splice", inputs.embeddings_shape, ROW_GROUP, 1),
            SpliceRows(self._isa, adds),
            shape=inputs.embeddings_shape,
            rows=inputs.embedded,
            given=inputs.embeddings_address,
            first_column=start,
            width=x.width,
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
        x = replace(self._plain(x), function=activation)
        if times is None:
            return x
        broadcast = x.width < times.width
        return replace(x, width=times.width, other=self.stored(times), broadcast=broadcast)

    def add(self, x: LazyRows, y: LazyRows) -> LazyRows:
        return replace(self._plain(x), function="add", other=self.stored(y))

    def scale(self, x: LazyRows, factor: float) -> LazyRows:
        return replace(self._plain(x), function="scale", parameters=np.array([factor], np.float32))

    def clip(self, x: LazyRows, low: float, high: float) -> LazyRows:
        bounds = np.array([low, high], np.float32)
        return replace(self._plain(x), function="clip", parameters=bounds)

    def columns(self, x: LazyRows, start: int, stop: int) -> LazyRows:
        return replace(self._plain(x), width=stop - start, first_column=start)

    def outputs(self, x: LazyRows) -> LazyRows:
        count, gathered = self._inputs.wanted.count, self._inputs.outputs
        if x.count is count:
            return x
        return replace(x, count=count, gathered=gathered, stored_as={}, rotated={})

    def hadamard(self, x: LazyRows, hadamard: Hadamard) -> LazyRows:
        if hadamard not in x.rotated:
            out = x.rotated[hadamard] = self._rows(x.count, x.width)
            self._launch(
                ("hadamard", x.count, 1, x.width // hadamard.block),
                HadamardTransform(self._isa, hadamard.block, hadamard.inverse),
                x=self.stored(x),
                blocks=x.width // hadamard.block,
                signs=_padded(hadamard.signs, 1),
                out=out.source,
                stride=out.stride,
            )
        return x.rotated[hadamard]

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
        x = self.hadamard(x, linear.rotation) if linear.rotation else x
        inputs, input_stride = self._inputs_for(x, matmul.micro)
        self._launch(
            (label, x.count, matmul.micro.token_group, matrix.panels),
            matmul,
            (matrix, x.count),
            tokens=x.count,
            weights=memory,
            panels=matrix.panels,
            blocks=matrix.blocks,
            inputs=inputs,
            input_stride=input_stride,
            scale=_padded(linear.scale, 1),
            bias=_padded(linear.bias, _WIDEST_PANEL),
            residual=residual,
            out=out,
            out_stride=stride_of(weight.rows),
        )

    def experts(
        self, x: LazyRows, logits: LazyRows, experts: Experts, residual: LazyRows | None = None
    ) -> LazyRows:
        choices = self._route(logits, experts)
        gate, up = (self._grouped(x, each, choices) for each in (experts.gate, experts.up))
        inner = replace(gate, function=experts.activation, other=up.source)
        results, out = self._grouped(inner, experts.down, choices), self._rows(x.count, x.width)
        self._launch(
            ("sum experts", x.count, ROW_GROUP, 1),
            SumExperts(self._isa, choices.active),
            tokens=x.count,
            rows=choices.rows,
            weights=choices.weights,
            results=results.source,
            residual=self.stored(residual) if residual else None,
            width=x.width,
            out=out.source,
            stride=out.stride,
        )
        return out

    def _route(self, logits: LazyRows, experts: Experts) -> _Choices:
        routing, most = experts.routing, self._capacity.tokens * experts.routing.active
        matrices = (self._weights[x.weight][0] for x in (experts.gate, experts.up, experts.down))
        task_rows = min(self._weights.matmul(x.layout).micro.token_group for x in matrices)
        chosen, weights, rows, sources = (Buffer(4 * most) for _ in range(4))
        tasks = Buffer(4 * len(ExpertTask._fields) * min(most, experts.count + most // task_rows))
        row_count, task_count = (machine.allocate(4).view(np.int32) for _ in range(2))
        sizes = self._isa, experts.count, routing.active
        self._launch(
            ("choose experts", logits.count, ROW_GROUP, 1),
            ChooseExperts(
                *sizes, routing.scores, routing.normalized, routing.epsilon, routing.scale
            ),
            tokens=logits.count,
            logits=self.stored(logits),
            stride=stride_of(logits.width),
            bias=_padded(routing.bias, SLICE),
            chosen=chosen,
            weights=weights,
        )
        self._launch(
            ("sort choices", np.ones(1, np.int32), 1, 1),
            SortChoices(*sizes, task_rows),
            tokens=logits.count,
            chosen=chosen,
            row_count=row_count,
            sources=sources,
            rows=rows,
            task_count=task_count,
            tasks=tasks,
        )
        return _Choices(routing.active, weights, rows, sources, row_count, tasks, task_count)

    def _grouped(self, x: LazyRows, linear: Linear, choices: _Choices) -> LazyRows:
        """`x` is the tokens' rows, or the sorted ones. The result is sorted."""
        matrix, memory = self._weights[linear.weight]
        micro, weight = self._weights.matmul(matrix.layout).micro, matrix.tensor
        inputs, input_stride = self._inputs_for(x, micro)
        out = self._rows(choices.row_count, matrix.rows, choices.active)
        in_order = np.arange(self._capacity.tokens * choices.active, dtype=np.int32)
        self._launch(
            (
                f"{weight.kind} experts {matrix.rows}x{weight.columns}",
                choices.task_count,
                1,
                matrix.panels,
            ),
            GroupedMatmul(micro, matrix.layout),
            (matrix, choices.row_count),
            task_count=choices.task_count,
            tasks=choices.tasks,
            weights=memory,
            experts=matrix.count,
            panels=matrix.panels,
            blocks=matrix.blocks,
            inputs=inputs,
            sources=in_order if x.count is choices.row_count else choices.sources,
            input_stride=input_stride,
            scale=_padded(linear.scale, 1),
            bias=_padded(linear.bias, matrix.panel_rows),
            out=out.source,
            out_stride=out.stride,
        )
        return out

    def attention(
        self, queries: LazyRows, keys: LazyRows | None, values: LazyRows | None, heads: Heads
    ) -> LazyRows:
        inputs, group = self._inputs, heads.count // heads.kv_count
        cache = head_cache(self._isa, heads.size, self._capacity.kv_type)
        pages, owner = self._memory.attention[heads]
        table, token_pages = inputs.tables[pages]
        querying = inputs.every if queries.count is inputs.every.count else inputs.wanted
        rotated = Buffer(self._capacity.tokens * heads.count * cache.query_size)
        common: dict[str, Argument] = {"cache": pages.share(owner), "page_stride": pages.stride}

        norms = heads.query_norm, heads.key_norm, heads.value_norm
        unused = Norm(np.ones(heads.size, np.float32), 0.0)
        parameters = [_norm_parameters(norm or unused, heads.size) for norm in norms]
        pairs = len(heads.rope.frequencies) if heads.rope else 0
        has_axes = heads.rope is not None and heads.rope.axes is not None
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
                query_scales=_padded(heads.query_scales, 1),
                rope=inputs.rope_tables[heads.rope] if heads.rope else None,
                rope_rows=rows.rope_rows if has_axes else rows.positions,
                out=rotated,
            )

        bias, horizon = heads.distance_bias, (heads.window or _UNLIMITED) - 1
        attend = Attend(cache, group, bias is not None, heads.score_cap, heads.looks_ahead)
        out, work = self._rows(queries.count, queries.width), querying.attention[pages]
        results: dict[str, Argument] = {
            "split_partials": Buffer(SPARE_PARTIALS * heads.count * attend.partials.nbytes),
            "sinks": _padded(heads.sinks, 1),
            "out": out.source,
            "out_stride": out.stride,
        }
        self._launch(
            ("attention", work.tasks.count, 1, heads.kv_count),
            attend,
            **common,
            **results,
            tokens=querying.count,
            rotated=rotated,
            task_count=work.tasks.count,
            tasks=work.tasks.values,
            members=work.members.values,
            positions=querying.positions,
            table=table,
            kv_heads=heads.kv_count,
            behind=horizon,
            ahead=0 if heads.causal else horizon,
            horizons=querying.horizons,
            bias=None if bias is None else _pad_edges(bias),
            reach=None if bias is None else bias.shape[1] // 2,
        )
        self._launch(
            ("merge spans", work.merges.count, 1, heads.count),
            MergeSpans(attend.partials),
            **results,
            merges=work.merges.values,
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
        norm = _norm_parameters(rule.norm, rule.value_size)
        skips, stored = np.zeros_like(rule.rates), self.stored(strengths)
        return self._recur("delta rule", x, decays, rule, skips, strengths=stored, norm=norm)

    def scan(self, x: LazyRows, decays: LazyRows, space: StateSpace) -> LazyRows:
        return self._recur("state space", x, decays, space, space.skips, strengths=None, norm=None)

    def _recur(
        self,
        label: str,
        x: LazyRows,
        decays: LazyRows,
        rule: Recurrence,
        skips: Floats,
        **own: Argument,
    ) -> LazyRows:
        segments, out = self._inputs.segments, self._rows(x.count, rule.count * rule.value_size)
        self._launch(
            (label, segments.count, 1, rule.count),
            recurrence_kernel(rule, self._isa),
            **own,
            segment_count=segments.count,
            segments=segments.values,
            x=self.stored(x),
            stride=stride_of(x.width),
            decays=self.stored(decays),
            gate_stride=stride_of(rule.count),
            heads=rule.count,
            key_heads=rule.key_count,
            gates=_interleave([rule.rates, rule.decay_bias, skips], 1),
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
            x.stored_as[micro] = Buffer(self._capacity.tokens * x.per_token * stride), stride
            label = x.function if isinstance(x.function, str) else "clamped swiglu"
            self._launch(
                (label, x.count, ROW_GROUP, 1),
                MapRows(micro, x.function, x.other is not None, x.broadcast),
                tokens=x.count,
                sources=x.gathered,
                x=x.source,
                offset=4 * x.first_column,
                stride=x.stride,
                other=x.other,
                other_stride=stride_of(x.width),
                width=x.width,
                parameters=x.parameters,
                out=x.stored_as[micro][0],
                out_stride=stride,
            )
        return x.stored_as[micro]

    def _rows(self, count: np.ndarray, width: int, per_token: int = 1) -> LazyRows:
        buffer = Buffer(self._capacity.tokens * per_token * stride_of(width))
        return LazyRows(count, width, buffer, stride_of(width), per_token=per_token)

    def _plain(self, x: LazyRows) -> LazyRows:
        """`x`, computed and stored, so that another function can be applied to it."""
        return LazyRows(x.count, x.width, self.stored(x), stride_of(x.width))

    def _launch(
        self,
        work: tuple[str, np.ndarray, int, int],
        kernel: PlannedKernel,
        matmul: tuple[PackedMatrix, np.ndarray] | None = None,
        /,
        **arguments: Argument,
    ) -> None:
        label, count, per_item, times = work
        self.launches.append(Launch(label, kernel, arguments, count, per_item, times, matmul))


def _padded(values: Floats | None, multiple: int) -> Floats | None:
    """A copy whose last axis has zeros up to a `multiple`."""
    if values is None:
        return None
    *others, size = values.shape
    out = np.zeros((*others, ceil_div(size, multiple) * multiple), np.float32)
    out[..., :size] = values
    return out


def _pad_edges(bias: Floats) -> Floats:
    """Repeat the ends, so that a page's biases are adjacent at any distance."""
    padding = (0, 0), (PAGE_TOKENS, PAGE_TOKENS)
    return np.ascontiguousarray(np.pad(bias, padding, mode="edge"), np.float32)


def _interleave(arrays: list[Floats], run: int) -> Floats:
    """Take `run` values from each array in turn, with zeros past their ends."""
    rows = np.pad(np.array(arrays, np.float32), ((0, 0), (0, -len(arrays[0]) % run)))
    return rows.reshape(len(arrays), -1, run).swapaxes(0, 1).ravel()


def _norm_parameters(norm: Norm, run: int) -> Floats:
    """Epsilon, then weights and biases, interleaved in runs of `run`."""
    bias = np.zeros_like(norm.weight) if norm.bias is None else norm.bias
    return np.concatenate([[norm.epsilon], _interleave([norm.weight, bias], run)], dtype=np.float32)
