"""Two turns and a tool call, in Ollama's and Anthropic's dialects: dialects.py CLIENT URL

It prints the city that the tool was called for, and the two answers.
"""

import json
import sys

QUESTION, KEY = "What is the weather in Oban?", "dummy"


def weather(city: str) -> str:
    """Give today's weather.

    Args:
        city: The town's name.
    """
    return "drizzle"


def with_ollama(url):
    import ollama

    client = ollama.Client(url, headers={"authorization": f"Bearer {KEY}"})
    messages = [{"role": "user", "content": QUESTION}]

    def turn():
        messages.append(client.chat("tiny", messages, tools=[weather]).message)
        return messages[-1]

    arguments = turn().tool_calls[0].function.arguments
    messages.append({"role": "tool", "content": weather(**arguments)})
    first = turn().content
    messages.append({"role": "user", "content": "Thanks."})
    return arguments["city"], first, turn().content


def with_anthropic(url):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=KEY)
    fields = {"model": "tiny", "max_tokens": 200, "tools": [anthropic.beta_tool(weather)]}
    messages = [{"role": "user", "content": QUESTION}]
    # The runner first tries to send only what is new, as a thread.
    runner = client.beta.messages.tool_runner(messages=messages, **fields)
    call, first = (message.content[0] for message in runner)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    contents = [call.to_dict()], [result], first.text, "Thanks."
    messages += [
        {"role": ("assistant", "user")[i % 2], "content": c} for i, c in enumerate(contents)
    ]
    last = client.beta.messages.tool_runner(messages=messages, **fields).until_done()
    return call.input["city"], first.text, last.content[0].text


def with_langchain(chat):
    from langchain_core.messages import HumanMessage, ToolMessage

    chat, messages = chat.bind_tools([weather]), [HumanMessage(QUESTION)]

    def turn():
        first, *rest = chat.stream(messages)
        messages.append(sum(rest, first))
        assert messages[-1].usage_metadata["input_tokens"] > 0
        return messages[-1]

    [call] = turn().tool_calls
    messages.append(ToolMessage(weather(**call["args"]), tool_call_id=call["id"]))
    first = turn().text
    messages.append(HumanMessage("Thanks."))
    return call["args"]["city"], first, chat.invoke(messages).text


def with_langchain_ollama(url):
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    server = {"base_url": url, "client_kwargs": {"headers": {"authorization": f"Bearer {KEY}"}}}
    assert len(OllamaEmbeddings(model="vectors", **server).embed_documents(["a", "b"])) == 2
    return with_langchain(ChatOllama(model="tiny", validate_model_on_init=True, **server))


def with_langchain_anthropic(url):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import HumanMessage

    chat = ChatAnthropic(model="tiny", base_url=url, api_key=KEY)
    assert chat.get_num_tokens_from_messages([HumanMessage(QUESTION)]) > 0
    return with_langchain(chat)


if __name__ == "__main__":
    print(json.dumps(globals()[f"with_{sys.argv[1]}"](sys.argv[2])))
