"""`dunnock run`"""

import json
from dataclasses import asdict
from typing import Annotated, Any

from dunnock.cli.asking import ConstraintFlags, TurnFlags
from dunnock.cli.console import is_interactive, piped_lines, show, warn_if_cut
from dunnock.cli.options import (
    ConfigFile,
    Images,
    LlmFlags,
    ModelSource,
    SamplingFlags,
    System,
)
from dunnock.cli.parameters import Argument, Option
from dunnock.cli.starting import starting
from dunnock.errors import InvalidRequest


def run(
    model: ModelSource,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="By default, or as -, standard input.")
    ] = None,
    *,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    images: Images = None,
    system: System = None,
    config: ConfigFile = None,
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
    with starting():
        from dunnock.engine.request import chat_request, prompt_requests
        from dunnock.engine.stream import ResultStream
        from dunnock.sampling.params import with_default_ends
        from dunnock.text.chat.image_parts import read_image_file

        params = sampling.params(
            n=n, logprobs=logprobs, prompt_logprobs=prompt_logprobs, **constraint.settings()
        )
        if not as_json and (n, logprobs, prompt_logprobs) != (1, None, None):
            raise InvalidRequest("--n, --logprobs and --prompt-logprobs need --json")
        if raw and system is not None:
            raise InvalidRequest("--system needs the chat template, which --raw skips")
        if (settings := turn.settings()) and raw:
            raise InvalidRequest("tools and reasoning need the chat template, which --raw skips")
        if raw and images:
            raise InvalidRequest("--image needs the chat template, which --raw skips")
        text, files = _read_prompt(prompt), list(map(read_image_file, images or ()))
        llm = flags.load(model, config)
    with llm:
        params = with_default_ends(params, llm.model.sampling_defaults)
        context = llm.engine.context
        messages: list[dict[str, Any]] = [{"role": "user", "content": text, "images": files}]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        if raw:
            [request] = prompt_requests(context, [text], params)
        else:
            request = chat_request(context, messages, params, **settings)
        with ResultStream(llm.engine, [request]) as stream:
            if not as_json:
                show(iter(stream), params, [])
                return
            stream.skip_deltas()
            for _ in stream:
                pass
        for completion in stream.completions():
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
