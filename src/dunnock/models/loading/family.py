"""What a family's file declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.models.loading.settings import Settings
from dunnock.models.loading.weights import TensorNames, Weights
from dunnock.models.network import Network


@dataclass(frozen=True)
class Family:
    """Of several with one name, the first reads GGUF files."""

    name: str  # GGUF's general.architecture
    model_types: Mapping[str, Mapping[str, Any]]  # config.json's, each with transformers' defaults
    setting_names: Mapping[str, str]  # GGUF's -> config.json's
    tensor_names: TensorNames
    build: Callable[[Settings, Weights], Network]  # whatever it leaves unread is refused
    in_gguf: bool = True  # if not, GGUF has no such architecture
    # Fills in the keys that some published GGUF files leave out.
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict
