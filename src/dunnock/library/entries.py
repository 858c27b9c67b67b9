"""A model under a name, with the options and defaults that it is loaded with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from dunnock.checks import must_be
from dunnock.core.model import find_backend
from dunnock.errors import ContextBuilderError, InvalidRequest
from dunnock.llm.base import BaseLLM
from dunnock.llm.options import LlmOptions, checked_options
from dunnock.pooling.config import PoolerConfig, flag
from dunnock.sampling.params import SamplingParams

L = TypeVar("L", bound=BaseLLM)

LLM_DEFAULTS: Mapping[str, Any] = BaseLLM.__init__.__kwdefaults__ or {}
SAMPLING_KEYS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
TEXT_KEYS = ("system", "chat_template")


@dataclass(frozen=True)
class ModelEntry:
    """`options` are those of `LLM`, `truncate`, and the keys above."""

    name: str
    source: str
    options: Mapping[str, Any] = field(default_factory=dict)
    shared_pooler_config: PoolerConfig | None = None  # from --pooler-config, for the pooling models
    shared: frozenset[str] = frozenset()  # the options that were given for several models at once
    store: str = field(default="", compare=False)  # where it was found: "hub", "ollama" or "folder"
    parent: "ModelEntry | None" = None  # of an adapter that runs on another entry's weights

    @property
    def root(self) -> "ModelEntry":
        """The entry that is loaded to serve this one."""
        return self.parent or self

    @property
    def sampling(self) -> dict[str, Any]:
        return {key: self.options[key] for key in SAMPLING_KEYS if key in self.options}

    def checked(self) -> LlmOptions:
        """Raises for any bad option, without reading the model."""
        with self.naming():
            SamplingParams(**self.sampling)
            flag("truncate", self.options.get("truncate", False))
            for key in TEXT_KEYS:
                if not isinstance(self.options.get(key, ""), str):
                    raise must_be(key, "text in quotes", self.options[key])
            options = checked_options({**LLM_DEFAULTS, **self.options})
            find_backend(options.config.backend)
            return options

    def load(self, kind: type[L]) -> L:
        llm = kind(self.source, **{k: v for k, v in self.options.items() if k in LLM_DEFAULTS})
        model, source, system = llm.model, *map(self.options.get, ("chat_template", "system"))
        if self.store:  # nobody has typed its source, and a client must not learn that path
            llm.pooler.name = self.name
        if self.store or self.sampling or source or system is not None:
            llm.engine.context.model = replace(
                model,
                name=llm.pooler.name,
                sampling_defaults=replace(model.sampling_defaults, **self.sampling),
                chat_template=model.chat_template.changed(source, system),
            )
        return llm

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Put the model's name before a complaint about its options."""
        try:
            yield
        except (InvalidRequest, ContextBuilderError) as error:
            raise type(error)(f"{self.name}: {error}") from None

    def without_paths(self, message: str) -> str:
        """A message for a client, which knows the model by its name."""
        return message.replace(self.source, self.name).replace(str(Path.home()), "~")
