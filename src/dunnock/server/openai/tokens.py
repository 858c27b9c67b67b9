"""`/tokenize`, `/detokenize` and `/tokenizer_info`"""

from typing import Any, ClassVar

from pydantic import Field, SkipValidation

from dunnock.checks import token_ids
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.server.body import Fields, Request
from dunnock.server.models import GENERATE
from dunnock.server.openai.chat import Messages
from dunnock.server.openai.logprobs import token_text
from dunnock.server.openai.shaping import Tools
from dunnock.server.route import Exchange, Json, Route
from dunnock.text.tokenizer.tokenizer import encode_prompt
from dunnock.text.tools.calls import read_tools

_FOR_MESSAGES = ("chat_template_kwargs", "add_generation_prompt", "tools")


class TokenizeRequest(Request):
    prompt: str | None = Field(None, description="Give this or `messages`.")
    messages: Messages | None = Field(None, description="A conversation, for the chat template.")
    add_special_tokens: bool | None = Field(
        None, description="For `prompt`: add what the model expects around it. True by default."
    )
    add_generation_prompt: bool | None = Field(
        None, description="For `messages`: open the assistant's turn. True by default."
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="For `messages`: variables for the chat template."
    )
    tools: Tools = Field(None, description="For `messages`: functions that the model may call.")
    return_token_strs: bool | None = Field(None, description="Also give each token's text.")

    neutral: ClassVar = {"continue_final_message": (False,)}


class DetokenizeRequest(Request):
    tokens: SkipValidation[list[int]] = Field(description="Token ids.")


async def tokenize(request: TokenizeRequest, exchange: Exchange) -> Json:
    """Give the `tokens` of a prompt or conversation, their `count`, and `max_model_len`."""
    return await exchange.compute(_tokenize, request, exchange.models.choose(request.model).llm)


async def detokenize(request: DetokenizeRequest, exchange: Exchange) -> Json:
    """Give the text of token ids as `prompt`, special tokens included."""
    return await exchange.compute(_detokenize, request, exchange.models.choose(request.model).llm)


async def tokenizer_info(request: Fields, exchange: Exchange) -> Json:
    """Give the first language model's `chat_template`, and its special tokens by role."""
    template = exchange.models.choose(None, GENERATE).llm.model.chat_template
    return {"eos_token": None, **template.roles, "chat_template": template.source(has_tools=False)}


def _tokenize(request: TokenizeRequest, llm: AsyncLLM) -> Json:
    if request.messages is not None and request.prompt is None:
        if request.add_special_tokens:
            why = "add_special_tokens is for a prompt; the chat template adds its own"
            raise InvalidRequest(why, param="add_special_tokens")
        tokens = llm.model.chat_template.encode(
            request.messages,
            tools=[tool.declaration for tool in read_tools(request.tools).values()],
            chat_template_kwargs=request.chat_template_kwargs,
            add_generation_prompt=request.add_generation_prompt is not False,
        )
    elif request.prompt is None or request.messages is not None:
        raise InvalidRequest("give either prompt or messages", param="prompt")
    elif name := next((each for each in _FOR_MESSAGES if getattr(request, each)), None):
        raise InvalidRequest(f"{name} needs messages, not a prompt", param=name)
    elif request.add_special_tokens is False:
        tokens = llm.tokenizer.encode(request.prompt, add_special=False)
    else:
        tokens = encode_prompt(llm.tokenizer, request.prompt)
    names = [token_text(llm.tokenizer, t) for t in tokens] if request.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": llm.max_model_len,
        "tokens": tokens,
        "token_strs": names,
    }


def _detokenize(request: DetokenizeRequest, llm: AsyncLLM) -> Json:
    tokenizer = llm.tokenizer
    ids = token_ids(request.tokens, len(tokenizer), lambda why: InvalidRequest(why, param="tokens"))
    return {"prompt": tokenizer.decode(ids, special=True)}


ROUTES = (
    Route("POST", "/tokenize", TokenizeRequest, tokenize),
    Route("POST", "/detokenize", DetokenizeRequest, detokenize),
    Route("GET", "/tokenizer_info", Fields, tokenizer_info),
)
