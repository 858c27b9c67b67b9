"""Reads the shared blocks from a checkpoint, so that a family only has to arrange them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dunnock.models.blocks import Attention, Block, Branch, Embedding, Layer, Mlp, Stack
from dunnock.models.loading.heads import read_classifier, read_head, read_projection
from dunnock.models.loading.rope import RopeSettings, read_rope
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights, picked
from dunnock.models.loading.windows import read_window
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
        self, settings: Settings, weights: Weights, variant: Variant, extra_layers: int = 0
    ) -> None:
        """The file counts `extra_layers` that the network does not run."""
        self.settings, self.weights, self.variant = settings, weights, variant
        self.width = settings.count("embedding_length")
        self.depth = max(settings.count("block_count") - extra_layers, 1)
        self.length = settings.count("context_length")
        kind = "" if variant.centered else "rms_"
        self.epsilon = settings.number(f"attention.layer_norm_{kind}epsilon")
        for index in range(self.depth):  # before anything is allocated for so many
            weights.stored(f"blk.{index}.ffn_down.weight")
        key = settings.name("hidden_activation")
        name = settings.stored.choice(key, ACTIVATIONS) if key in settings.stored else ""
        self.activation = ACTIVATIONS.get(name, variant.activation)
        if self.activation != variant.activation:
            settings.inexpressible.append(f"the activation {self.activation} in this family")
        if not variant.causal:
            settings.expect(**{settings.name("attention.causal"): False})
            settings.pass_over("is_causal")
            settings.shown("attention.causal", False)

    def shape(self) -> Heads:
        """Heads with no positions or norms, in the sizes that the settings give."""
        settings, stored = self.settings, self.settings.stored
        count = settings.count("attention.head_count")
        kv_count = settings.count("attention.head_count_kv", count)
        size = settings.count("attention.key_length", self.width // count)
        if settings.count("attention.value_length", size) != size:
            raise stored.unsupported("attention.value_length", f" beside keys of {size}")
        return self.checked(Heads(count, kv_count, size, size**-0.5, causal=self.variant.causal))

    def checked(self, heads: Heads) -> Heads:
        bad, name = self.settings.stored.bad, self.settings.name
        if not heads.kv_count or heads.count % heads.kv_count:
            raise bad(
                name("attention.head_count_kv"), f"a divisor of the {heads.count} query heads"
            )
        if heads.size > _MAX_HEAD or (heads.size % 2 and self.variant.rope):
            raise bad(
                name("attention.key_length"), f"even and at most {_MAX_HEAD}, not {heads.size}"
            )
        return heads

    def heads(
        self, sliding: Sequence[bool] = (), shapes: Mapping[bool, Heads] | None = None
    ) -> list[Heads]:
        """Each layer's heads, with their RoPE and window. `shapes` go by whether they slide."""
        sliding = sliding or [False] * self.depth
        shapes = shapes or dict.fromkeys(sliding, self.shape())
        variant, heads = self.variant.rope, dict(shapes)
        ropes: dict[bool, RopeSettings] = {}
        if variant:
            for slides, shape in shapes.items():
                ropes[slides] = read_rope(self.settings, self.weights, variant, shape.size, slides)
            self.length = max(self.length, min(rope.reach for rope in ropes.values()))
        built = {rope: rope.build() for rope in ropes.values()}
        if len(built) > 1 and not (variant and variant.local):
            self.settings.inexpressible.append("a RoPE for each layer type in this family")
        for slides, rope in ropes.items():
            scales = rope.query_scales(min(self.settings.max_model_len or self.length, self.length))
            heads[slides] = replace(heads[slides], rope=built[rope], query_scales=scales)
        window = read_window(self.settings, self.variant, sliding, self.length)
        return [replace(heads[slides], window=window if slides else None) for slides in sliding]

    def norm(self, stem: str, size: int | None = None) -> Norm:
        size, variant = size or self.width, self.variant
        weight = self.weights.array(f"{stem}.weight", size)
        if variant.norm_offset and not self.settings.from_gguf:
            weight = weight + np.float32(variant.norm_offset)
            self.weights.export_array(f"{stem}.weight", weight)
        bias = self.weights.bias(stem, size, variant.norm_bias)
        return Norm(weight, self.epsilon, bias, variant.centered)

    def attention(self, index: int, heads: Heads, gated: bool = False) -> Attention:
        """If `gated`, each head's rows in the query matrix are followed by its gate's."""
        name, weights, variant = f"blk.{index}.attn_", self.weights, self.variant
        queries, keys = heads.count * heads.size, heads.kv_count * heads.size
        sizes = {"q": queries * (1 + gated), "k": keys, "v": keys}
        if f"{name}qkv.weight" in weights:
            fused = weights.fused(f"{name}qkv", [*sizes.values()], self.width, variant.qkv_bias)
            parts = dict(zip(sizes, fused, strict=True))
        else:
            # With normed values and no matrix for them, the keys serve.
            shared = heads.value_norm and f"{name}v.weight" not in weights
            parts = {
                part: weights.linear(name + part, sizes[part], self.width, variant.qkv_bias)
                for part in ("q" if heads.source else "qk" if shared else "qkv")
            }
        if variant.rope and variant.rope.paired_rows:
            parts |= {part: self._unpaired(name + part, parts[part], heads.size) for part in "qk"}
        if gated:
            rows = np.arange(2 * queries).reshape(heads.count, 2, heads.size)
            parts["q"], parts["gate"] = (picked(parts["q"], rows[:, i].ravel()) for i in (0, 1))
        if variant.head_norms:
            key_norm = None if heads.source else self.norm(f"{name}k_norm", heads.size)
            query_norm = self.norm(f"{name}q_norm", heads.size)
            heads = replace(heads, query_norm=query_norm, key_norm=key_norm)
        output = weights.linear(f"{name}output", self.width, queries, variant.output_bias)
        key, value = (None if heads.source else parts.get(part) for part in "kv")
        return Attention(parts["q"], key, value, output, heads, parts.get("gate"))

    def mlp(self, index: int, inner: int | None = None) -> Mlp:
        name, weights, bias = f"blk.{index}.ffn_", self.weights, self.variant.mlp_bias
        inner, gate = inner or self.settings.count("feed_forward_length"), None
        if self.variant.mlp == "fused":
            gate, up = weights.fused(f"{name}up", [inner, inner], self.width, bias)
        else:
            if self.variant.mlp == "gated":
                gate = weights.linear(f"{name}gate", inner, self.width, bias)
            up = weights.linear(f"{name}up", inner, self.width, bias)
        return Mlp(
            gate, up, weights.linear(f"{name}down", self.width, inner, bias), self.activation
        )

    def stored_mlps(self) -> list[Mlp]:
        """Each layer's MLP at the size that its matrices have, where settings only imply it."""
        downs = (self.weights.stored(f"blk.{i}.ffn_down.weight") for i in range(self.depth))
        sizes = [down.columns for down in downs]
        mlps = [self.mlp(index, size) for index, size in enumerate(sizes)]
        self.settings.shown("feed_forward_length", sizes if len(set(sizes)) > 1 else sizes[0])
        return mlps

    def layer(self, index: int, mixer: Block, mlp: Mlp | None = None) -> Layer:
        def branch(block: Block, before: str, around: str, after: str) -> Branch:
            name, norms = f"blk.{index}.", self.variant.norms
            if norms == "after":
                return Branch(None, block, sum_norm=self.norm(name + after))
            output_norm = self.norm(name + around) if norms == "around" else None
            return Branch(self.norm(name + before), block, output_norm, self.variant.residual_scale)

        return Layer(
            branch(mixer, "attn_norm", "post_attention_norm", "attn_output_norm"),
            branch(
                mlp or self.mlp(index), self.variant.mlp_norm, "post_ffw_norm", "layer_output_norm"
            ),
        )

    def layers(self, heads: Iterable[Heads]) -> list[Layer]:
        """Layers that all attend."""
        return [self.layer(i, self.attention(i, layer)) for i, layer in enumerate(heads)]

    def embedding(self, scale: float = 1.0, *, positions: bool = False) -> Embedding:
        """The tables of tokens, of learned `positions`, and of token types if the file has one."""
        weights, rows = self.weights, self.weights.stored("token_embd.weight").rows
        tokens = weights.matrix(
            "token_embd.weight", self.settings.count("vocab_size", rows), self.width
        )
        sizes: dict[str, tuple[int, Index]] = {}
        if "token_types.weight" in weights:
            sizes["token_types"] = weights.stored("token_types.weight").rows or 1, "token_types"
        if positions:
            sizes["position_embd"] = self.length, "positions"
        added = tuple(
            (weights.table(f"{name}.weight", count, self.width), index)
            for name, (count, index) in sizes.items()
        )
        return Embedding(tokens, scale, added)

    def network(
        self,
        family: str,
        layers: Iterable[Layer],
        embedding: Embedding | None = None,
        final_norm: str | None = "output_norm",
    ) -> Network:
        """The layers as one stack, with whichever heads the checkpoint has."""
        settings, weights = self.settings, self.weights
        embedding = embedding or self.embedding()
        body = Stack(embedding, tuple(layers), self.norm(final_norm) if final_norm else None)
        classifier = read_classifier(settings, weights, self.variant, self.width, self.norm)
        generates = self.variant.causal and classifier is None
        if not generates:
            weights.skip("output.")
        settings.exported["context_length"] = self.length
        types = [table.rows for table, index in embedding.added if index == "token_types"]
        return Network(
            family,
            body,
            read_head(settings, weights, embedding.tokens) if generates else None,
            self.width,
            embedding.tokens.rows,
            self.length,
            token_types=max(types, default=1),
            classifier=classifier,
            projection=read_projection(settings, weights, self.width),
        )

    def _unpaired(self, stem: str, linear: Linear, size: int) -> Linear:
        """GGUF has RoPE's pairs side by side, where `Rope` has them half a head apart."""
        order = np.arange(linear.weight.rows).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
        if self.settings.from_gguf:
            return picked(linear, np.argsort(order))
        for name in {f"{stem}.weight", f"{stem}.bias"} & self.weights.exported.keys():
            self.weights.export_rows(name, order)
        return linear
