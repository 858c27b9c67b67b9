"""The options of `LLM`, checked before anything slow is done."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from dunnock.checks import one_of, whole
from dunnock.core.builder import KV_TYPES, MOST_SEQUENCES
from dunnock.core.cache_folder import CacheFolder
from dunnock.core.model import ModelConfig, Source
from dunnock.errors import InvalidRequest
from dunnock.llm.adapting import checked_adapters
from dunnock.llm.drafting import checked_speculate
from dunnock.llm.persisting import open_cache_folder
from dunnock.pooling.config import PoolerConfig, read_config


@dataclass(frozen=True, kw_only=True)
class LlmOptions:
    config: ModelConfig
    max_concurrent: int
    max_queue_size: int
    kv_cache_tokens: int | None
    kv_type: str
    speculate: str
    draft_model: Source | None
    pooler_config: PoolerConfig
    cache_folder: CacheFolder | None
    adapters: Mapping[str, str]


def checked_options(given: Mapping[str, Any]) -> LlmOptions:
    """`given` has every keyword argument of `LLM`."""

    def count(name: str, high: int | None) -> int | None:
        return None if given[name] is None else whole(name, given[name], 1, high, InvalidRequest)

    one_of("kv_type", given["kv_type"], KV_TYPES, InvalidRequest)
    most = whole("max_concurrent", given["max_concurrent"], 1, MOST_SEQUENCES, InvalidRequest)
    return LlmOptions(
        config=ModelConfig(**{each.name: given[each.name] for each in fields(ModelConfig)}),
        max_concurrent=most,
        max_queue_size=count("max_queue_size", None) or sys.maxsize,
        kv_cache_tokens=count("kv_cache_tokens", 2**31 - 1),
        kv_type=given["kv_type"],
        speculate=checked_speculate(given["speculate"], given["draft_model"]),
        draft_model=given["draft_model"],
        pooler_config=read_config(given["pooler_config"]),
        cache_folder=open_cache_folder(given["prefix_cache_dir"], given["prefix_cache_gb"]),
        adapters=checked_adapters(given["adapters"], given["backend"]),
    )
