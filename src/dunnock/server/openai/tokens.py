"""`/tokenize`, `/detokenize` and `/tokenizer_info`"""

from typing import Any, ClassVar

from pydantic import Field, SkipValidation

from dunnock.checks import token_ids
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.server.body import Body, Fields, optional
from dunnock.server.encoding import Json, LongText
from dunnock.server.openai.chat import Messages
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.openai.logprobs import token_text
from dunnock.server.openai.shaping import Tools
from dunnock.server.route import Exchange, Route
from dunnock.text.tokenizer.tokenizer import encode_prompt
from dunnock.text.tools.offers import read_tools
from dunnock.warning import warn

_FOR_MESSAGES = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "tools")


class TokenizeRequest(Body):
    prompt: str | None = optional("Give this or `messages`.")
    messages: Messages | None = optional("A conversation, for the chat template.")
    add_special_tokens: bool | None = optional(
        "For `prompt`: add what the model expects around it. True by default."
    )
    add_generation_prompt: bool | None = optional(
        "For `messages`: open the assistant's turn. True by default."
    )
    chat_template_kwargs: dict[str, Any] | None = optional(
        "For `messages`: variables for the chat template."
    )
    tools: Tools = optional("For `messages`: functions that the model may call.")
    return_token_strs: bool | None = optional("Also give each token's text.")
    continue_final_message: bool | None = optional("For `messages`: leave the last one open.")

    takes_images = True
    aliases: ClassVar = {"content": "prompt", "add_special": "add_special_tokens"}  # llama.cpp's
    neutral: ClassVar = {"with_pieces": (False,), "parse_special": (True,)}

    @classmethod
    def translated(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("content") is not None and data.get("add_special_tokens") is None:
            data.setdefault("add_special", False)  # as in llama.cpp, whose form this is
        return super().translated(data)


class DetokenizeRequest(Body):
    tokens: SkipValidation[list[int]] = Field(description="Token ids.")


async def tokenize(body: TokenizeRequest, exchange: Exchange) -> Json:
    """Give the `tokens` of a prompt or conversation, their `count`, and `max_model_len`."""
    return await exchange.compute(_tokenize, body, (await exchange.model(body.model)).llm)


async def detokenize(body: DetokenizeRequest, exchange: Exchange) -> Json:
    """Give the text of token ids as `prompt` and as `content`, special tokens included."""
    return await exchange.compute(_detokenize, body, (await exchange.model(body.model)).llm)


async def tokenizer_info(body: Fields, exchange: Exchange) -> Json:
    """Give the first language model's `chat_template`, and its special tokens by role."""
    template = (await exchange.model(None, GENERATE)).llm.model.chat_template
    return {"eos_token": None, **template.roles, "chat_template": template.source(has_tools=False)}


def _tokenize(body: TokenizeRequest, llm: AsyncLLM) -> Json:
    if body.messages is not None and body.prompt is None:
        if body.add_special_tokens:
            why = "add_special_tokens has no effect on messages, as the chat template adds its own"
            warn(why, "add_special_tokens")
        tokens = llm.model.chat_template.encode(
            body.messages,
            tools=[tool.declaration for tool in read_tools(body.tools).values()],
            chat_template_kwargs=body.chat_template_kwargs,
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=bool(body.continue_final_message),
        )
    elif body.prompt is None or body.messages is not None:
        raise InvalidRequest("give either prompt or messages", param="prompt")
    elif name := next((each for each in _FOR_MESSAGES if getattr(body, each)), None):
        raise InvalidRequest(f"{name} needs messages, not a prompt", param=name)
    elif body.add_special_tokens is False:
        tokens = llm.tokenizer.encode(body.prompt, add_special=False)
    else:
        tokens = encode_prompt(llm.tokenizer, body.prompt)
    names = (token_text(llm.tokenizer, t) for t in tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": llm.max_model_len,
        "tokens": iter(tokens),
        "token_strs": names,
    }


def _detokenize(body: DetokenizeRequest, llm: AsyncLLM) -> Json:
    tokenizer = llm.tokenizer
    ids = token_ids(body.tokens, len(tokenizer), lambda why: InvalidRequest(why, param="tokens"))
    text = LongText(tokenizer.decode(ids, special=True))
    return {"prompt": text, "content": text}


ROUTES = (
    Route(OPENAI, "POST", "/tokenize", TokenizeRequest, tokenize),
    Route(OPENAI, "POST", "/detokenize", DetokenizeRequest, detokenize),
    Route(OPENAI, "GET", "/tokenizer_info", Fields, tokenizer_info),
)
