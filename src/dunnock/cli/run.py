"""`dunnock run`"""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from dunnock.cli.asking import ConstraintFlags, TurnFlags
from dunnock.cli.console import is_interactive, piped_lines, show, warn_if_cut
from dunnock.cli.options import LlmFlags, ModelSource, SamplingFlags, System, with_flags
from dunnock.errors import InvalidRequest


@with_flags
def run(
    model: ModelSource,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="By default, or as -, standard input.")
    ] = None,
    *,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    system: System = None,
    as_json: Annotated[
        bool, Option("--json", help="Print each answer whole, as one line of JSON.")
    ] = False,
    n: Annotated[int, Option("--n", help="The number of answers. Needs --json.")] = 1,
    logprobs: Annotated[
        int | None, Option(help="Score the answer, with this many rivals a token. Needs --json.")
    ] = None,
    prompt_logprobs: Annotated[
        int | None, Option(help="Score the prompt likewise. Needs --json.")
    ] = None,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    turn: TurnFlags,
    flags: LlmFlags,
) -> None:
    """Answer one prompt, streaming to standard output."""
    from dunnock.llm.base import chat_prompt
    from dunnock.llm.blocking import LLM

    params = sampling.params(
        n=n, logprobs=logprobs, prompt_logprobs=prompt_logprobs, **constraint.settings()
    )
    if not as_json and (n, logprobs, prompt_logprobs) != (1, None, None):
        raise InvalidRequest("--n, --logprobs and --prompt-logprobs need --json")
    if raw and system is not None:
        raise InvalidRequest("--system needs the chat template, which --raw skips")
    if (settings := turn.settings()) and raw:
        raise InvalidRequest("tools and --think need the chat template, which --raw skips")
    text = _read_prompt(prompt)
    with LLM(model, **flags.given()) as llm:
        request: str | list[int] = text
        if not raw:
            messages = [] if system is None else [{"role": "system", "content": system}]
            messages.append({"role": "user", "content": text})
            request, params = chat_prompt(llm.model, messages, params, **settings)
        if not as_json:
            show(llm.stream(request, params), params, [])
            return
        for completion in llm.generate([request], params):
            print(json.dumps(asdict(completion)))
            warn_if_cut(completion, params)


def _read_prompt(prompt: str | None) -> str:
    if prompt is None and is_interactive():
        raise InvalidRequest("give a prompt after the model, or pipe one in")
    if prompt is None or prompt == "-":
        prompt = "".join(piped_lines()).removesuffix("\n")
    if not prompt:
        raise InvalidRequest("the prompt is empty")
    return prompt
