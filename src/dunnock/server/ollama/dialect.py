"""Ollama's errors, its lines of JSON, and the fields that its routes share."""

import time
from datetime import UTC, datetime
from typing import Any, ClassVar

from pydantic import SkipValidation

from dunnock.library.entries import ModelEntry
from dunnock.pooling.recipe import GENERATE
from dunnock.server.body import Body, Fields, optional
from dunnock.server.durations import seconds_of
from dunnock.server.encoding import Json, to_json
from dunnock.server.models import ServedModel
from dunnock.server.route import ApiDialect, Exchange
from dunnock.warning import warn

_LONGEST_NAME = 512


def line(data: object) -> str:
    return f"{to_json(data)}\n"


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


OLLAMA = ApiDialect(
    error_body=lambda error: {"error": error.message},
    error_schema={
        "type": "object",
        "required": ["error"],
        "properties": {"error": {"type": "string"}},
    },
    stream_type="application/x-ndjson",
    stream_error=lambda error: line({"error": error.message}),
    needs_json_type=False,
)


class OllamaOptions(Fields):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    num_predict: int | None = None
    num_ctx: int | None = None
    stop: SkipValidation[list[str] | None] = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    aliases: ClassVar = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
    inert = frozenset(
        {"num_gpu", "main_gpu", "low_vram", "num_batch", "num_thread", "numa", "f16_kv", "num_keep"}
        | {"use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only"}
        | {"mirostat_tau", "mirostat_eta", "penalize_newline", "draft_num_predict"}
    )
    neutral: ClassVar = {"mirostat": (0,), "typical_p": (1,), "tfs_z": (1,)}


class OllamaBody(Body):
    aliases: ClassVar[dict[str, str]] = {"name": "model"}

    def name_for(self, entry: ModelEntry) -> str:
        """A reply names the model as the request did."""
        return (self.model or entry.name)[:_LONGEST_NAME]

    @classmethod
    def translated(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Ollama reads a field's name in any letter case, and Go's clients send "" for none."""
        return super().translated(
            {name.lower(): value for name, value in data.items() if value != ""}
        )


class ModelUse(OllamaBody):
    """A request that loads its model."""

    options: OllamaOptions | None = optional("Sampling settings, under Ollama's names.")
    keep_alive: SkipValidation[float | str | None] = optional(
        "How long a model that was loaded on demand then stays: seconds, or a time such as `10m`."
    )

    @property
    def keep_seconds(self) -> float | None:
        return None if self.keep_alive is None else seconds_of("keep_alive", self.keep_alive)

    async def served(self, exchange: Exchange, task: str | None) -> ServedModel:
        model = await exchange.model(self.model, task, keep_alive=self.keep_seconds)
        wanted, length = self.options and self.options.num_ctx, model.llm.max_model_len
        if wanted and wanted > length and task == GENERATE:
            warn(f"num_ctx is above the {length} tokens that {model.name} has room for", "options")
        return model


class Stopwatch:
    """A request's durations, in nanoseconds."""

    def __init__(self) -> None:
        self._started = self._lap = time.perf_counter_ns()
        self._laps: Json = {}

    def lap(self, name: str) -> None:
        """End this duration, unless it has ended. It is never 0, as clients divide by it."""
        if name not in self._laps:
            now = time.perf_counter_ns()
            self._laps[name], self._lap = max(1, now - self._lap), now

    def durations(self) -> Json:
        return {"total_duration": time.perf_counter_ns() - self._started, **self._laps}
