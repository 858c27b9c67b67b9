"""The flags that several commands share. A flag that is left out keeps the library's default."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dunnock.errors import InvalidRequest

if TYPE_CHECKING:
    from dunnock.sampling.params import SamplingParams

ModelSource = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a Hugging Face folder, a Hub id such as org/repo or org/repo:Q4_K_M, "
        "or the address of a model's page.",
    ),
]
PoolerJson = Annotated[
    str | None,
    Option(metavar="JSON", help='Fields of PoolerConfig, such as {"pooling_type": "CLS"}.'),
]
System = Annotated[str | None, Option(help="A system message to start with.")]


@dataclass(frozen=True)
class Flags:
    """A group of flags. A command takes one as a parameter, under `@with_flags`."""

    def given(self) -> dict[str, Any]:
        """The flags that were set, as keyword arguments."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class ModelFlags(Flags):
    backend: Annotated[
        str | None, Option(help="cpu (the default), torch, llamacpp or reference.")
    ] = None
    device: Annotated[str | None, Option(help="The device that the backend runs on.")] = None
    precision: Annotated[
        str | None, Option(help="auto (the default), f32, bf16, q8_0 or q4_0.")
    ] = None
    threads: Annotated[int | None, Option(help="By default, one for each fast core.")] = None
    max_model_len: Annotated[
        int | None, Option(help="The most tokens in prompt and answer together.")
    ] = None
    kv_type: Annotated[str | None, Option(help="auto (the default), f16, f32 or q8_0.")] = None


@dataclass(frozen=True)
class EngineFlags(ModelFlags):
    max_concurrent: Annotated[
        int | None, Option(help="The most requests that run at once; 16 by default.")
    ] = None
    kv_cache_tokens: Annotated[
        int | None, Option(help="The KV cache's capacity, over all requests.")
    ] = None


@dataclass(frozen=True)
class LlmFlags(EngineFlags):
    speculate: Annotated[
        str | None, Option(help="Draft tokens ahead: auto (the default), ngram or off.")
    ] = None
    draft_model: Annotated[
        str | None, Option(metavar="MODEL", help="A smaller model to draft tokens with.")
    ] = None


@dataclass(frozen=True)
class SamplingFlags(Flags):
    max_tokens: Annotated[int | None, Option(help="The longest answer.")] = None
    min_tokens: Annotated[int | None, Option(help="The shortest answer.")] = None
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, Option(help="Keep tokens up to this total probability.")] = None
    min_p: Annotated[
        float | None, Option(help="Keep tokens at least this share as likely as the best.")
    ] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End at this text. Repeatable.")
    ] = None
    stop_token_ids: Annotated[
        list[int] | None, Option(metavar="ID", help="End at this token. Repeatable.")
    ] = None
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Go on past the model's end tokens.")
    ] = False
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, discourages tokens of the prompt and answer.")
    ] = None
    presence_penalty: Annotated[
        float | None, Option(help="Subtracted from each token in the answer.")
    ] = None
    frequency_penalty: Annotated[
        float | None, Option(help="Subtracted each time a token is in the answer.")
    ] = None
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Added to a token's logit. Repeatable.")
    ] = None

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


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each keyword-only `Flags` parameter of `command` as the flags in it."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [
        inspect.Parameter(
            flag.name, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=flag.type
        )
        for group in groups.values()
        for flag in fields(group)
    ]

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        gathered = {
            name: group(**{flag.name: values.pop(flag.name) for flag in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
