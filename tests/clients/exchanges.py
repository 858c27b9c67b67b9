"""Two turns with one Python client, whose first answer needs a tool: `exchanges.py CLIENT URL`.

It prints the cities that the tool was called with, and then each turn's answer.
"""

import asyncio
import json
import sys

QUESTION, FOLLOW_UP, KEY = "What is the weather in Oban?", "Thanks.", "none"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
cities = []


def weather(city: str) -> str:
    """Today's weather."""
    cities.append(city)
    return "drizzle"


def chat_loop(create):
    def turn(text):
        messages.append({"role": "user", "content": text})
        while True:
            tools = [{"type": "function", "function": FUNCTION}]
            message = create(messages=messages, tools=tools).choices[0].message
            messages.append(message)
            for call in message.tool_calls or ():
                result = weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if not message.tool_calls:
                return message.content

    messages = []
    return turn(QUESTION), turn(FOLLOW_UP)


def with_openai(url):
    from openai import OpenAI

    client = OpenAI(base_url=url, api_key=KEY)
    return chat_loop(lambda **fields: client.chat.completions.create(model="any", **fields))


def with_litellm(url):
    from litellm import completion

    options = {"model": "openai/any", "api_base": url, "api_key": KEY}
    return chat_loop(lambda **fields: completion(**options, **fields))


def with_pydantic_ai(url, model_class="OpenAIChatModel"):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, model_class)("any", provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, instructions="Be brief.", system_prompt="Be kind.", tools=[weather])
    first = agent.run_sync(QUESTION)
    return first.output, agent.run_sync(FOLLOW_UP, message_history=first.all_messages()).output


def with_pydantic_ai_responses(url):
    return with_pydantic_ai(url, "OpenAIResponsesModel")


async def with_openai_agents(url):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("any", AsyncOpenAI(base_url=url, api_key=KEY))
    agent = agents.Agent("Helper", model=model, tools=[agents.function_tool(weather)])
    first = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in first.stream_events():
        pass
    second = await agents.Runner.run(agent, FOLLOW_UP, previous_response_id=first.last_response_id)
    return first.final_output, second.final_output


async def with_llama_index(url):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.core.memory import ChatMemoryBuffer
    from llama_index.llms.openai_like import OpenAILike

    kinds = {"is_chat_model": True, "is_function_calling_model": True}
    agent = FunctionAgent(
        llm=OpenAILike(model="any", api_base=url, api_key=KEY, **kinds), tools=[weather]
    )
    memory = ChatMemoryBuffer(token_limit=4000, tokenizer_fn=str.split)
    return [str(await agent.run(text, memory=memory)) for text in (QUESTION, FOLLOW_UP)]


def with_langchain(url):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    own = tool(weather)
    model = ChatOpenAI(model="any", base_url=url, api_key=KEY, streaming=True).bind_tools([own])
    messages = [("user", QUESTION)]
    messages.append(model.invoke(messages))
    messages += [own.invoke(call) for call in messages[-1].tool_calls]
    messages.append(first := model.invoke(messages))
    return first.content, model.invoke([*messages, ("user", FOLLOW_UP)]).content


if __name__ == "__main__":
    answers = globals()[f"with_{sys.argv[1]}"](sys.argv[2])
    answers = asyncio.run(answers) if asyncio.iscoroutine(answers) else answers
    print(json.dumps([*cities, *answers]))
