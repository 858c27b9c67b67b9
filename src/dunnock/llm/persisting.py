"""From the options `prefix_cache_dir` and `prefix_cache_gb` to a prefix cache on disk."""

import logging
import os
from pathlib import Path

from dunnock.checks import gigabytes, must_be
from dunnock.core.cache_folder import CacheFolder
from dunnock.core.context import Context
from dunnock.core.disk_prefixes import DiskPrefixes
from dunnock.core.executor import InPlace
from dunnock.core.paged import PagedModel
from dunnock.core.paged_sequences import PagedSequences
from dunnock.errors import InvalidRequest
from dunnock.pooling.recipe import GENERATE

_USUAL_GB = 10


def open_cache_folder(path: object, size_gb: object) -> CacheFolder | None:
    if path is None:
        if size_gb is not None:
            raise InvalidRequest("prefix_cache_gb needs prefix_cache_dir", param="prefix_cache_gb")
        return None
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise must_be("prefix_cache_dir", "a folder's path", path)
    most_bytes = gigabytes("prefix_cache_gb", _USUAL_GB if size_gb is None else size_gb)
    return CacheFolder(Path(os.path.expanduser(name)).absolute(), most_bytes)  # noqa: PTH111


def build_disk_prefixes(context: Context, folder: CacheFolder | None) -> DiskPrefixes | None:
    model, sequences = context.model, context.sequences
    if folder is None or model.recipe.tasks[0] != GENERATE:  # texts to pool seldom come again
        return None
    if (
        isinstance(model, PagedModel)
        and isinstance(sequences, PagedSequences)
        and isinstance(sequences.executor, InPlace)
    ):
        return DiskPrefixes(sequences, folder, model.fingerprint(sequences.executor))
    why = "prefix_cache_dir has no effect, because the %s backend cannot store prefixes"
    logging.getLogger(__name__).warning(why, model.config.backend)
    return None
