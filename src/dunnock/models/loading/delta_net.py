"""Reading a Gated DeltaNet block."""

import numpy as np

from dunnock.models.blocks import DeltaNet
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.weights import Weights
from dunnock.models.ops import Convolution, DeltaRule, Linear, Norm


def read_delta_net(reader: Reader, index: int) -> DeltaNet:
    settings, weights, width, name = reader.settings, reader.weights, reader.width, f"blk.{index}."
    count, key_count = settings.count("ssm.time_step_rank"), settings.count("ssm.group_count")
    key_size = settings.count("ssm.state_size")
    if count % key_count:
        raise settings.stored.bad(settings.name("ssm.group_count"), f"a divisor of {count}")
    if settings.from_gguf:
        size = max(settings.count("ssm.inner_size") // count, 1)
    else:
        size = settings.stored.count("linear_value_head_dim", 128)
    settings.exported["ssm.inner_size"] = values = count * size
    if size != key_size:
        settings.inexpressible.append("DeltaNet keys and values of different sizes")
    mixed = 2 * key_count * key_size + values

    def pair(joined: str, **outputs: int) -> list[Linear]:
        """Newer converters store these two products as one."""
        if f"{name}{joined}.weight" in weights:
            return weights.fused(name + joined, [*outputs.values()], width)
        return [weights.linear(name + stem, rows, width) for stem, rows in outputs.items()]

    inputs, gate = pair("attn_qkv_gate", attn_qkv=mixed, attn_gate=values)
    strength, decay = pair("ssm_beta_alpha", ssm_beta=count, ssm_alpha=count)
    taps = weights.array(f"{name}ssm_conv1d.weight", mixed, settings.count("ssm.conv_kernel"))
    rates, decay_bias = (weights.array(name + part, count) for part in ("ssm_a", "ssm_dt.bias"))
    norm = Norm(weights.array(f"{name}ssm_norm.weight", size), reader.epsilon)
    output = weights.linear(f"{name}ssm_out", width, values)
    if not settings.from_gguf:
        with np.errstate(over="ignore"):
            rates = -np.exp(rates)
        weights.export_array(f"{name}ssm_a", rates)
    # The output's quantized blocks span heads, so they have to run in the order of their file.
    tiled = settings.from_gguf and count > key_count
    rule = DeltaRule(count, key_count, key_size, size, rates, decay_bias, norm, tiled)
    if count > key_count and not tiled:
        _export_tiled(weights, name, rule)
    convolution = Convolution(taps.T.copy(), activation=reader.activation)
    return DeltaNet(inputs, gate, strength, decay, convolution, rule, output)


def _export_tiled(weights: Weights, name: str, rule: DeltaRule) -> None:
    heads = np.arange(rule.count).reshape(rule.key_count, -1).T.ravel()
    values = (heads[:, None] * rule.value_size + np.arange(rule.value_size)).ravel()
    first = 2 * rule.key_count * rule.key_size
    for part in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
        weights.export_rows(name + part, heads)
    for part in ("attn_qkv.weight", "ssm_conv1d.weight"):
        weights.export_rows(name + part, np.concatenate([np.arange(first), first + values]))
    weights.export_rows(f"{name}attn_gate.weight", values)
    output = f"{name}ssm_out.weight"
    weights.exported[output] = weights.exported[output].picked_columns(values)
