"""What config.json says of how a folder's weights were quantized. FP8 and MXFP4 can be read."""

from typing import Any

from dunnock.errors import UnsupportedModel
from dunnock.models.loading.values import MAX_COUNT, Values

_KEYS = ("quantization_config", "compression_config", "quantization")


def read_quantization(source: str, config: Values) -> tuple[int, ...]:
    """The rows and columns that share a scale, if the config says. Other methods are refused."""
    key = next((key for key in _KEYS if key in config), None)
    if key is None:
        return ()
    table = config.table(key)
    match table:
        case {"quant_method": "mxfp4"}:
            return ()
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {
            "quant_algo": "FP8" | "FP8_PB_WO" | "FP8_PER_CHANNEL_PER_TOKEN"
        }:
            return _block(config, key, table.get("weight_block_size"))
        case {"format": "float-quantized" | "naive-quantized", "config_groups": dict(groups)}:
            schemes: list[Any] = [
                each.get("weights") for each in groups.values() if isinstance(each, dict)
            ]
            blocks = [each.get("block_structure") for each in filter(_is_fp8, schemes)]
            is_rotated = table.get("transform_config")
            if blocks and blocks == blocks[:1] * len(groups) and not is_rotated:
                return _block(config, key, blocks[0])
    method = "mlx" if "quantization" in config else table.get("quant_method")
    raise UnsupportedModel(
        f"{source} is quantized with {method!r:.100} ({key} in config.json), which dunnock does "
        "not read. Use the model that it was made from, with --precision q4_0 or q8_0 if memory "
        "is short, or a GGUF of that model, named as in org/repo-GGUF:Q4_K_M"
    )


def _is_fp8(scheme: Any) -> bool:
    return isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)


def _block(config: Values, key: str, block: Any) -> tuple[int, ...]:
    match block:
        case None:
            return ()
        case [int(rows), int(columns)] if 0 < min(block) <= max(block) <= MAX_COUNT:
            return rows, columns
    raise config.bad(key, "an object whose block size is two whole numbers")
