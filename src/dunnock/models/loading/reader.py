"""Reads the shared blocks from a checkpoint, so that a family only has to arrange them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from dunnock.formats.tensor import Tensor
from dunnock.models.blocks import Attention, Block, Branch, Embedding, Layer, Mixture, Mlp, Stack
from dunnock.models.loading.mixtures import read_mixture
from dunnock.models.loading.rope import read_rope
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.task_heads import read_classifier, read_head, read_projection
from dunnock.models.loading.variant import Bias, Variant
from dunnock.models.loading.weights import ModelWeights, picked
from dunnock.models.loading.windows import WINDOW
from dunnock.models.network import Network
from dunnock.models.ops import Activation, Heads, Index, Linear, Norm

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_MAX_HEAD = 4096


class Reader:
    def __init__(
        self,
        family: str,
        variant: Variant,
        settings: ModelSettings,
        weights: ModelWeights,
        max_model_len: int | None,
    ) -> None:
        self.family, self.variant, self.settings, self.weights = family, variant, settings, weights
        self._max_model_len = max_model_len  # as asked for, and not yet checked
        self.width = settings.count("embedding_length")
        counts_mtp = variant.mtp_layers and settings.from_gguf
        self._extra = settings.count("nextn_predict_layers", 0, least=0) if counts_mtp else 0
        self.depth = max(settings.count("block_count") - self._extra, 1)
        self.length = settings.count("context_length")
        kind = "" if variant.centered else "rms_"
        self.epsilon = settings.number(f"attention.layer_norm_{kind}epsilon")
        self.activation = variant.activation
        if "hidden_activation" in settings:
            self.activation = ACTIVATIONS[settings.choice("hidden_activation", ACTIVATIONS)]
        if not variant.causal:
            settings.expect({"attention.causal": False})
            settings.ignore("attention.causal")

    def require_layers(self) -> None:
        """A damaged count must fail here, before anything is allocated for each layer."""
        for index in range(self.depth):
            if not self.has_experts(index):
                self.weights.stored(f"blk.{index}.ffn_down.weight")
        self.weights.skip(*(f"blk.{self.depth + i}." for i in range(min(self._extra, self.depth))))

    @cached_property
    def sliding(self) -> list[bool]:
        rule = self.variant.sliding
        return rule(self.settings, self.depth) if rule else [False] * self.depth

    def shape(self, count: int, kv_count: int, size: int) -> Heads:
        """Heads in these sizes, with no positions or norms yet."""
        bad = self.settings.bad
        if not kv_count or count % kv_count:
            raise bad("attention.head_count_kv", f"a divisor of the {count} query heads")
        if size > _MAX_HEAD or (size % 2 and self.variant.rope):
            raise bad("attention.key_length", f"even and at most {_MAX_HEAD}, not {size}")
        return Heads(count, kv_count, size, (size or 1) ** -0.5, causal=self.variant.causal)

    def _usual_shape(self) -> Heads:
        settings = self.settings
        count = settings.count("attention.head_count")
        kv_count = settings.count("attention.head_count_kv", count)
        size = settings.count("attention.key_length", self.width // count)
        if settings.count("attention.value_length", size) != size:
            raise settings.unsupported("attention.value_length", f" beside keys of {size}")
        return self.shape(count, kv_count, size)

    def heads(self, shapes: Mapping[bool, Heads] | None = None) -> list[Heads]:
        """Each layer's heads, with their RoPE and window. `shapes` go by whether a layer slides."""
        heads = dict(shapes or dict.fromkeys(self.sliding, self._usual_shape()))
        if variant := self.variant.rope:
            asked = self._max_model_len
            ropes = {
                slides: read_rope(self.settings, self.weights, variant, shape.size, slides, asked)
                for slides, shape in heads.items()
            }
            self.length = max(self.length, min(rope.stretched_length for rope in ropes.values()))
            built = {rope: rope.build() for rope in ropes.values()}  # equal ones share an object
            for slides, rope in ropes.items():
                scales = rope.query_scales(min(asked or self.length, self.length))
                heads[slides] = replace(heads[slides], rope=built[rope], query_scales=scales)
        if any(self.sliding):
            window = self.settings.count(WINDOW)
            if not self.variant.causal:
                window = window // 2 + 1  # files give the span of both sides
            if window < self.length:  # a longer one hides nothing
                heads[True] = replace(heads[True], window=window)
        return [replace(heads[slides]) for slides in self.sliding]  # each layer needs its own

    def _has(self, bias: Bias) -> bool | None:
        return self.settings.switch(bias) if isinstance(bias, str) else bias

    def norm(self, stem: str, size: int | None = None) -> Norm:
        size, variant = size or self.width, self.variant
        weight = self.weights.array(f"{stem}.weight", size)
        if variant.norm_offset and not self.settings.from_gguf:
            weight = weight + np.float32(variant.norm_offset)
        bias = self.weights.bias(stem, size, self._has(variant.norm_bias))
        return Norm(weight, self.epsilon, bias, variant.centered)

    def attention(self, index: int, heads: Heads, gated: bool = False) -> Attention:
        """If `gated`, each head's rows in the query matrix are followed by its gate's."""
        name, weights, variant = f"blk.{index}.attn_", self.weights, self.variant
        queries, keys = heads.count * heads.size, heads.kv_count * heads.size
        sizes, bias = (
            {"q": queries * (1 + gated), "k": keys, "v": keys},
            self._has(variant.qkv_bias),
        )
        if f"{name}qkv.weight" in weights:
            fused = weights.fused(f"{name}qkv", [*sizes.values()], self.width, bias)
            parts = dict(zip(sizes, fused, strict=True))
        else:
            # Where values are normed and have no matrix, the keys serve as values too.
            shared = heads.value_norm and f"{name}v.weight" not in weights
            parts = {
                part: weights.linear(name + part, sizes[part], self.width, bias)
                for part in ("q" if heads.source else "qk" if shared else "qkv")
            }
        if variant.rope and variant.rope.paired_rows:
            parts |= {part: _unpaired(parts[part], heads.size) for part in "qk"}
        if gated:
            rows = np.arange(2 * queries).reshape(heads.count, 2, heads.size)
            parts["q"], parts["gate"] = (picked(parts["q"], rows[:, i].ravel()) for i in (0, 1))
        if variant.head_norms:
            key_norm = None if heads.source else self.norm(f"{name}k_norm", heads.size)
            query_norm = self.norm(f"{name}q_norm", heads.size)
            heads = replace(heads, query_norm=query_norm, key_norm=key_norm)
        bias = self._has(variant.output_bias)
        output = weights.linear(f"{name}output", self.width, queries, bias)
        key, value = (None if heads.source else parts.get(part) for part in "kv")
        return Attention(parts["q"], key, value, output, heads, parts.get("gate"))

    def mlp(self, index: int, inner: int | None = None) -> Mlp:
        name, weights, bias = f"blk.{index}.ffn_", self.weights, self._has(self.variant.mlp_bias)
        inner, gate = inner or self.settings.count("feed_forward_length"), None
        if self.variant.mlp == "fused":
            gate, up = weights.fused(f"{name}up", [inner, inner], self.width, bias)
        else:
            if self.variant.mlp == "gated":
                gate = weights.linear(f"{name}gate", inner, self.width, bias)
            up = weights.linear(f"{name}up", inner, self.width, bias)
        down = weights.linear(f"{name}down", self.width, inner, bias)
        return Mlp(gate, up, down, self.activation)

    def stored_mlp(self, index: int) -> Mlp:
        """The layer's MLP at the size that its matrices have, where settings only imply it."""
        self.settings.ignore("feed_forward_length")
        return self.mlp(index, self.weights.stored(f"blk.{index}.ffn_down.weight").columns)

    def has_experts(self, index: int) -> bool:
        names = (f"blk.{index}.ffn_{part}.weight" for part in ("gate_inp", "down_exps"))
        return bool(self.variant.mixture) and any(name in self.weights for name in names)

    def mixture(self, index: int) -> Mixture:
        settings, weights, variant = self.settings, self.weights, self.variant.mixture
        assert variant is not None
        layer = f"blk.{index}."
        return read_mixture(settings, weights, variant, layer, self.width, self.activation)

    def feed_forward(self, index: int) -> Mlp | Mixture:
        return self.mixture(index) if self.has_experts(index) else self.mlp(index)

    def layer(self, index: int, mixer: Block, mlp: Block | None = None) -> Layer:
        def branch(block: Block, before: str, around: str, after: str) -> Branch:
            name, norms = f"blk.{index}.", self.variant.norms
            if norms == "after":
                return Branch(None, block, sum_norm=self.norm(name + after))
            output_norm = self.norm(name + around) if norms == "around" else None
            return Branch(self.norm(name + before), block, output_norm, self.variant.residual_scale)

        first = branch(mixer, "attn_norm", "post_attention_norm", "attn_output_norm")
        mlp = mlp or self.feed_forward(index)
        return Layer(
            first, branch(mlp, self.variant.mlp_norm, "post_ffw_norm", "layer_output_norm")
        )

    def layers(self, heads: Iterable[Heads]) -> list[Layer]:
        """An attention layer for each of `heads`."""
        return [self.layer(i, self.attention(i, layer)) for i, layer in enumerate(heads)]

    def embedding(self, scale: float = 1.0, padding: int | None = None) -> Embedding:
        """The table of tokens, with those of token types and positions where the model has them.

        With RoBERTa's `padding` id, that token has the position of its id, and others follow it.
        """
        weights, width = self.weights, self.width
        rows = self.settings.count("vocab_size", weights.stored("token_embd.weight").rows)
        tokens = weights.matrix("token_embd.weight", rows, width)
        added: list[tuple[Tensor, Index]] = []
        if "token_types.weight" in weights:
            types = weights.stored("token_types.weight").rows or 1
            added.append((weights.take("token_types.weight", types, width), "token_types"))
        if not self.variant.rope:
            positions = weights.take("position_embd.weight", self.length, width)
            if padding is None:
                added.append((positions, "positions"))
            elif padding + 1 < self.length:
                added.append((positions.picked(np.arange(padding, self.length)), "ranks"))
                self.length -= padding + 1
            else:
                raise self.settings.bad("pad_token_id", "less than the number of positions")
        norm = self.norm("token_embd_norm") if self.variant.embedding_norm else None
        return Embedding(tokens, scale, tuple(added), norm, weights.rotations.of_embeddings(width))

    def network(self, layers: Iterable[Layer], embedding: Embedding | None = None) -> Network:
        """The layers as one stack, with whichever task heads the checkpoint has."""
        settings, weights, final_norm = self.settings, self.weights, self.variant.final_norm
        embedding = embedding or self.embedding()
        body = Stack(embedding, tuple(layers), self.norm(final_norm) if final_norm else None)
        classifier = read_classifier(settings, weights, self.variant, self.width, self.norm)
        generates = self.variant.causal and classifier is None
        if not generates:
            weights.skip("output.")
        types = [table.rows for table, index in embedding.added if index == "token_types"]
        return Network(
            self.family,
            body,
            read_head(settings, weights, embedding.tokens) if generates else None,
            self.width,
            embedding.tokens.rows,
            self.length,
            token_types=max(types, default=1),
            classifier=classifier,
            projection=read_projection(settings, weights, self.width),
        )


def _unpaired(linear: Linear, head_size: int) -> Linear:
    """Llama's Q or K, with its rows in transformers' order."""
    assert linear.origin is not None
    marked = replace(linear, origin=linear.origin._replace(is_paired=True))
    if not linear.origin.from_gguf:
        return marked
    return picked(marked, np.argsort(paired_rows(linear.weight.rows, head_size)))


def paired_rows(rows: int, head_size: int) -> np.ndarray:
    """GGUF's order for Llama's Q and K: RoPE's pairs are side by side, not half a head apart."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
