"""The flags that several commands share. A flag that is left out keeps the library's default."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from dunnock.cli.parameters import Argument, Option
from dunnock.errors import InvalidRequest

if TYPE_CHECKING:
    from dunnock.llm.blocking import LLM
    from dunnock.sampling.params import SamplingParams

ModelSource = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a Hugging Face folder, a Hub id such as org/repo or org/repo:Q4_K_M, "
        "the address of a model's page, or a model's name in Ollama.",
    ),
]
PoolerJson = Annotated[
    str | None,
    Option(metavar="JSON", help='Fields of PoolerConfig, such as {"pooling_type": "CLS"}.'),
]
System = Annotated[str | None, Option(help="A system message to start with.")]
Images = Annotated[
    list[str] | None, Option("--image", metavar="FILE", help="A picture to show. Repeatable.")
]
ConfigFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="TOML, with a table of options and defaults for each model."),
]
ModelFolders = Annotated[
    list[Path] | None, Option(metavar="FOLDER", help="Offer the models in it too. Repeatable.")
]
KEY_VARIABLE = "DUNNOCK_API_KEY"


def flag(description: str, *names: str, metavar: str | None = None) -> Any:
    """A field of `Flags`. It is None unless the flag is given."""
    return Option(*names, help=description, metavar=metavar)


@dataclass(frozen=True)
class Flags:
    """A group of flags. A command takes one as a parameter."""

    def given(self) -> dict[str, Any]:
        """The flags that were set, as keyword arguments."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class ModelFlags(Flags):
    backend: str | None = flag("cpu (the default), torch, llamacpp or reference.")
    device: str | None = flag("The device that the backend runs on.")
    precision: str | None = flag("auto (the default), f32, bf16, q8_0 or q4_0.")
    threads: int | None = flag("By default, one for each fast core.")
    max_model_len: int | None = flag("The most tokens in prompt and answer together.")
    kv_type: str | None = flag("auto (the default), f16, f32, q8_0 or q4_0.")


@dataclass(frozen=True)
class EngineFlags(ModelFlags):
    max_concurrent: int | None = flag("The most requests that run at once; 16 by default.")
    kv_cache_tokens: int | None = flag("The KV cache's capacity, over all requests.")


@dataclass(frozen=True)
class LlmFlags(EngineFlags):
    speculate: str | None = flag("Draft tokens ahead: auto (the default), mtp, ngram or off.")
    draft_model: str | None = flag("A smaller model, or a draft head.", metavar="MODEL")
    prefix_cache_dir: str | None = flag(
        "Keep computed prompts in this folder, for later runs.", metavar="FOLDER"
    )
    prefix_cache_gb: float | None = flag("The most that this folder holds; 10 by default.")
    mmproj: str | None = flag(
        "A GGUF's vision tower. By default, the one beside it.", metavar="FILE"
    )
    max_image_tokens: int | None = flag("Scale each image down to so many tokens, for speed.")
    adapters: list[str] | None = flag(
        "A LoRA adapter to answer with. For requests, which name one as their model, repeatable.",
        "--adapter",
        metavar="NAME=SOURCE",
    )

    def given(self) -> dict[str, Any]:
        if not self.adapters:
            return super().given()
        from dunnock.library.config import name_and_source

        if len(named := dict(map(name_and_source, self.adapters))) < len(self.adapters):
            raise InvalidRequest("two adapters have one name; tell them apart with NAME=SOURCE")
        return super().given() | {"adapters": named}

    def load(self, model: str, config: Path | None) -> "LLM":
        """A model, or the one of that name in the config file. These flags win over its table."""
        from dunnock.library.config import config_tables, named_entry
        from dunnock.llm.adapting import require_at_most_one, use_by_default
        from dunnock.llm.blocking import LLM

        entry = named_entry(model, config_tables(config))
        if entry.options:
            entry.checked()
        require_at_most_one(chosen := self.given().get("adapters", {}))
        listed = entry.options.get("adapters") or {}
        chosen = {name: listed.get(source, source) for name, source in chosen.items()}
        llm = replace(entry, options={**entry.options, **self.given(), "adapters": chosen}).load(
            LLM
        )
        use_by_default(llm.engine.context, llm.adapters)
        return llm


@dataclass(frozen=True)
class RayFlags(Flags):
    ray: str | None = flag("Run on this Ray cluster: HOST:PORT or auto.", metavar="ADDRESS")
    replicas: int | None = flag("The number of engines on Ray; one for each node by default.")

    def __post_init__(self) -> None:
        if self.ray is None and self.replicas is not None:
            raise InvalidRequest("--replicas needs --ray")


@dataclass(frozen=True)
class SamplingFlags(Flags):
    max_tokens: int | None = flag("The longest answer.")
    min_tokens: int | None = flag("The shortest answer.")
    temperature: float | None = flag("0 always takes the likeliest token.")
    top_k: int | None = flag("Keep this many tokens; 0 keeps all.")
    top_p: float | None = flag("Keep tokens up to this total probability.")
    min_p: float | None = flag("Keep tokens at least this share as likely as the best.")
    seed: int | None = flag("Makes sampling repeatable.")
    stop: list[str] | None = flag("End at this text. Repeatable.", metavar="TEXT")
    stop_token_ids: list[int] | None = flag("End at this token. Repeatable.", metavar="ID")
    ignore_eos: bool | None = flag("Go on past the model's end tokens.", "--ignore-eos")
    repetition_penalty: float | None = flag("Above 1, discourages tokens of the prompt and answer.")
    presence_penalty: float | None = flag("Subtracted from each token in the answer.")
    frequency_penalty: float | None = flag("Subtracted each time a token is in the answer.")
    logit_bias: list[str] | None = flag("Added to a token's logit. Repeatable.", metavar="ID=BIAS")

    def params(self, **more: Any) -> "SamplingParams":
        from dunnock.sampling.params import SamplingParams

        biases: dict[int, float] = {}
        for pair in self.logit_bias or ():
            token, _, bias = pair.partition("=")
            try:
                biases[int(token)] = float(bias)
            except ValueError:
                raise InvalidRequest(f"--logit-bias takes ID=BIAS, not {pair!r}") from None
        if len(biases) < len(self.logit_bias or ()):
            raise InvalidRequest("--logit-bias names a token twice")
        values: dict[str, Any] = {**self.given(), "logit_bias": biases, **more}
        return SamplingParams(**values)
