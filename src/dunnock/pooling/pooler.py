"""Combines a call's options, the user's config and the model's recipe into a `Task`."""

import logging
import sys
import warnings
from dataclasses import replace
from functools import partial
from typing import TypedDict, Unpack

import numpy as np

from dunnock.checks import bad_param, must_be, one_of, shown
from dunnock.errors import InvalidRequest
from dunnock.models.classifier import Dense
from dunnock.pooling.config import PoolerConfig, count, flag
from dunnock.pooling.heads import Calibration, Layer, output_width
from dunnock.pooling.inputs import InputEncoder, Lengths
from dunnock.pooling.methods import MEAN_SQRT
from dunnock.pooling.recipe import TASKS, Recipe
from dunnock.pooling.task import Task
from dunnock.text.chat.template import ChatTemplate
from dunnock.text.tokenizer.tokenizer import Tokenizer, network_tokens
from dunnock.warning import is_collecting_warnings, warn

_log = logging.getLogger(__name__)
_TOKEN_TASKS = ("token_embed", "token_classify")
_VECTOR_TASKS = ("embed", "token_embed")
# The fields of the config that affect only some tasks, with those tasks.
_USES = {
    "seq_pooling_type": ("embed", "classify"),
    "dimensions": _VECTOR_TASKS,
    "enable_chunked_processing": ("embed",),
    **dict.fromkeys(("logit_mean", "logit_sigma"), ("classify", "token_classify")),
    **dict.fromkeys(("tok_pooling_type", "step_tag_id", "returned_token_ids"), _TOKEN_TASKS),
}


class Options(TypedDict, total=False):
    """What every pooling call takes. None is the same as leaving one out."""

    truncate_prompt_tokens: int | None  # cut longer inputs to this; -1 is the model's limit
    prompt_name: str | None  # one of the model's prompts, to put before each text or query
    prompt: str | None  # the caller's own prompt, in place of a named one
    dimensions: int | None
    use_activation: bool | None


class Pooler:
    """Makes one model's tasks. `config` is the given one, with the model's defaults filled in."""

    def __init__(
        self,
        recipe: Recipe,
        given: PoolerConfig,
        *,
        name: str,
        backend: str,
        tokenizer: Tokenizer,
        chat: ChatTemplate,
        max_length: int,
    ) -> None:
        self.recipe, self.given, self.name = recipe, given, name
        self._inputs = partial(InputEncoder, recipe, tokenizer, chat)
        self._backend, self._max_length = backend, max_length
        head = recipe.classifier
        usual = head.pooling if head else "LAST" if recipe.causal else "MEAN"
        chosen = given.seq_pooling_type
        self._methods = (chosen,) if chosen else recipe.methods or (usual,)
        if recipe.layers and len(self._methods) < len(recipe.methods):
            why = f"{name} joins {len(recipe.methods)} kinds of pooling, and its layers need all"
            raise InvalidRequest(why, param="seq_pooling_type")
        tag = recipe.step_tag_id if given.step_tag_id is None else given.step_tag_id
        kind = given.tok_pooling_type
        kind = kind or ("STEP" if tag is not None or given.returned_token_ids else "ALL")
        self._default_activation = recipe.normalizes or "embed" not in recipe.tasks
        self.config = replace(
            given,
            seq_pooling_type=self._methods[0].replace(MEAN_SQRT, "MEAN"),
            tok_pooling_type=kind,
            step_tag_id=tag if kind == "STEP" else None,
            use_activation=self._activates(None),
            dimensions=given.dimensions or recipe.dimensions,
        )
        self._check(network_tokens(tokenizer))

    def task(self, name: str, **options: Unpack[Options]) -> Task:
        """The task `score` is for a cross-encoder, and takes `Pair`s in place of texts."""
        one_of("task", name, TASKS, bad_param("task"))
        self.recipe.require(name, self.name)
        inputs, dimensions = self._encoder(name, options), options.get("dimensions")
        activates = self._activates(_asked_activation(options))
        if name in _VECTOR_TASKS:
            return self._vectors(name, inputs, activates, dimensions)
        if dimensions is not None:
            raise InvalidRequest(f"dimensions is for vectors, not for {name}", param="dimensions")
        return self._logits(name, inputs, activates)

    def layer_task(self, name: str, layer: object, **options: Unpack[Options]) -> Task:
        """One layer's hidden states, for any model. Its Dense modules and head have no part, and
        the vectors are normalized or shortened only if the user asks.
        """
        if name not in _VECTOR_TASKS:
            why = f"layer is for the tasks {' and '.join(_VECTOR_TASKS)}, not {shown(name)}"
            raise InvalidRequest(why, param="layer")
        methods = self._methods if name == "embed" else ()
        width, size = self.recipe.width * max(len(methods), 1), options.get("dimensions")
        size = self.given.dimensions if size is None else size
        activates = _asked_activation(options)
        activates = self.given.use_activation if activates is None else activates
        return Task(
            inputs=self._encoder(name, options),
            methods=methods,
            step_tag_id=self.config.step_tag_id,
            layer=self._inner_layer(layer),
            width=width,
            layers=[],
            columns=slice(width if size is None else count("dimensions", size, 1, width)),
            last_layers=["normalize"] if activates else [],
        )

    def longest(self, task: str) -> int | None:
        """The most tokens that an input may have; None if chunking takes any number."""
        most = self.config.max_embed_len
        if task == "embed" and self.config.enable_chunked_processing:
            return most
        return min(self._max_length, most or self._max_length)

    def _check(self, vocabulary: int) -> None:
        config, tasks = self.config, self.recipe.tasks
        for field, uses in _USES.items():
            if getattr(self.given, field) is not None and not set(uses) & set(tasks):
                _log.warning("%s is for %s, which %s lacks", field, " and ".join(uses), self.name)
        if config.step_tag_id is not None:
            count("step_tag_id", config.step_tag_id, 0, vocabulary - 1)
        head = self.recipe.classifier
        columns = len(head.labels) if head else vocabulary
        if not head and not self.recipe.generates:
            columns = output_width(self.recipe.token_layers, self.recipe.width)
        for column in config.returned_token_ids or ():
            count("returned_token_ids", column, 0, columns - 1)
        if self.given.dimensions is not None and "embed" in tasks:
            self.task("embed")

    def _encoder(self, task: str, options: Options) -> InputEncoder:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        lengths = self._lengths(task, options.get("truncate_prompt_tokens"))
        return self._inputs(lengths, self._prompt(options))

    def _inner_layer(self, layer: object) -> int | None:
        """`layer` indexes transformers' `hidden_states`. The last of those becomes None."""
        if (depth := self.recipe.depth) is None:
            if type(layer) is int and layer == -1:
                return None
            why = f"the {self._backend} backend gives only the last hidden states, layer -1"
            raise InvalidRequest(f'{why}; choose backend="cpu" (--backend cpu)', param="layer")
        index = count("layer", layer, -depth - 1, depth) % (depth + 1)
        return None if index == depth else index

    def _activates(self, asked: bool | None) -> bool:
        choices = (asked, self.given.use_activation, self._default_activation)
        return next(choice for choice in choices if choice is not None)

    def _lengths(self, task: str, truncate: object) -> Lengths:
        accepted = self.longest(task) or sys.maxsize
        piece = min(self._max_length, accepted)
        if truncate is None or (type(truncate) is int and truncate == -1):
            return Lengths(piece, accepted, None if truncate is None else piece)
        return Lengths(piece, accepted, count("truncate_prompt_tokens", truncate, 1, accepted))

    def _prompt(self, options: Options) -> str | None:
        name, prompt = options.get("prompt_name"), options.get("prompt")
        prompts = self.recipe.prompts
        if name is None:
            if prompt is not None and not isinstance(prompt, str):
                raise must_be("prompt", "a string", prompt)
            return prompt
        if prompt is not None:
            raise InvalidRequest("give prompt or prompt_name, not both", param="prompt")
        if not isinstance(name, str) or name not in prompts:
            known = f"it has {', '.join(prompts)}" if prompts else "it names none; use `prompt`"
            why = f"{self.name} has no prompt named {shown(name)}: {known}"
            raise InvalidRequest(why, param="prompt_name")
        return prompts[name]

    def _vectors(
        self, name: str, inputs: InputEncoder, activates: bool, dimensions: int | None
    ) -> Task:
        recipe, config = self.recipe, self.config
        methods, width, layers = self._methods, recipe.width * len(self._methods), recipe.layers
        if name == "token_embed":
            methods, width, layers = (), recipe.width, recipe.token_layers
        size = self._dimensions(dimensions, output_width(layers, width))
        columns: slice | list[int] = slice(size)
        if not methods and config.returned_token_ids and not recipe.generates:
            columns = list(config.returned_token_ids)[:size]
        return Task(
            inputs=inputs,
            methods=methods,
            step_tag_id=config.step_tag_id,
            width=width,
            layers=layers,
            columns=columns,
            last_layers=["normalize"] if activates else [],
        )

    def _dimensions(self, asked: int | None, full: int) -> int:
        size = self.config.dimensions if asked is None else asked
        size = full if size is None else count("dimensions", size, 1, full)
        if size in (full, self.recipe.dimensions):
            return size
        if (trained := self.recipe.matryoshka) is None:
            why = f"{self.name} declares no training for shortened vectors, so they may be poor"
            if asked is not None and is_collecting_warnings():
                warn(why, "dimensions")
            else:  # from one place, so that Python shows it once for each model
                warnings.warn(why, stacklevel=1)
        elif trained and size not in trained:
            why = f"{self.name} was trained for the dimensions {shown(list(trained))}, not {size}"
            raise InvalidRequest(why, param="dimensions")
        return size

    def _logits(self, name: str, inputs: InputEncoder, activates: bool) -> Task:
        recipe, config, head = self.recipe, self.config, self.recipe.classifier
        per_token = name == "token_classify"
        methods = () if per_token else self._methods
        kept = config.returned_token_ids if per_token else None
        ids, layers = None, list[Layer]()
        if head is not None:
            width = recipe.width * max(len(methods), 1)
            layers += (*recipe.layers, *head.layers)
        elif ids := kept or recipe.verdict:
            width, kept = len(ids), None
        else:
            why = "on a language model, token_classify needs returned_token_ids in pooler_config"
            raise InvalidRequest(why, param="task")
        if name == "score" and output_width(layers, width) == 2:  # the log-odds of yes against no
            layers.append(Dense(np.array([[1, -1]], np.float32)))
        size = len(kept) if kept else output_width(layers, width)
        last: list[Layer] = [Calibration(config.logit_mean or 0, config.logit_sigma or 1)]
        if activates:
            is_independent = size == 1 or (head is not None and head.multi_label)
            last.append(recipe.activation or ("sigmoid" if is_independent else "softmax"))
        return Task(
            inputs=inputs,
            methods=methods,
            step_tag_id=config.step_tag_id,
            logit_ids=ids,
            padding=head.padding if head and tuple(methods) == ("LAST",) else None,
            width=width,
            layers=layers,
            columns=list(kept) if kept else slice(size),
            last_layers=last,
        )


def _asked_activation(options: Options) -> bool | None:
    asked = options.get("use_activation")
    return None if asked is None else flag("use_activation", asked)
