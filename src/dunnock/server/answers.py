"""What every dialect needs to ask for an answer, and to end one."""

from typing import Literal

from dunnock.engine.results import Completion
from dunnock.errors import InvalidRequest, SchedulerError
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.server.encoding import Json
from dunnock.server.errors import SHUTTING_DOWN
from dunnock.text.chat.dialect import dialect_of
from dunnock.warning import warn

MAX_TOP_LOGPROBS = 20
MORE_ROOM = "raise --max-model-len or --max-memory-gb if the model allows"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def can_reason(template: str) -> bool:
    dialect = dialect_of(template)
    return bool(dialect.thinking or dialect.is_harmony)


def with_effort(
    variables: Json | None, llm: AsyncLLM, effort: Effort | None, param: str
) -> Json | None:
    """A template's variables. Any effort but `none` turns reasoning on. Only harmony has levels."""
    if effort is None:
        return variables
    thinks, source = effort != "none", llm.model.chat_template.source(has_tools=False)
    if thinks and not can_reason(source):
        warn(f"this model does not reason, so {param} has no effect", param)
        return variables
    variables = variables or {}
    if variables.get("enable_thinking", thinks) != thinks:
        raise InvalidRequest(f"{param} and enable_thinking disagree", param=param)
    if dialect_of(source).is_harmony:
        variables = {"reasoning_effort": effort} | variables
        if variables["reasoning_effort"] != effort:
            warn(f"reasoning_effort in chat_template_kwargs wins over {param}", param)
    return variables | {"enable_thinking": thinks}


def finished(completion: Completion) -> Completion:
    # A client that cancels no longer reads, so only a shutdown can have cancelled this.
    if completion.finish_reason == "cancelled":
        raise SchedulerError(SHUTTING_DOWN)
    return completion
