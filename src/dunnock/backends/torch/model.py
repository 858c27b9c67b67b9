"""A paged model whose cache lives on a device."""

from dataclasses import dataclass, fields, replace
from functools import partial

from dunnock.backends.torch.device import Device, choose
from dunnock.backends.torch.executor import TorchProgram
from dunnock.backends.torch.weights import check_room
from dunnock.core.model import ModelConfig, Source
from dunnock.core.paged import PagedModel, load_paged


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TorchModel(PagedModel):
    device: Device

    def available_memory(self) -> int:
        return self.device.available_memory()


def load_model(source: Source, config: ModelConfig) -> TorchModel:
    device = choose(config)
    compile, check = partial(TorchProgram, device=device), partial(check_room, device=device)
    model = load_paged(source, replace(config, device=None), compile, check)
    parts = {field.name: getattr(model, field.name) for field in fields(model)}
    parts["config"] = config
    return TorchModel(**parts, device=device)
