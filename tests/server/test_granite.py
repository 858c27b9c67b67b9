"""The published Granite, beside transformers, and served to OpenAI's client as a user would."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import logits
from tests.server.serving import serving
from tests.talking import tool

pytestmark = pytest.mark.heavy
GREEDY = {"model": "granite", "temperature": 0, "max_tokens": 80}
WEATHER = {"Paris": "sunny", "Oslo": "snowing"}


@pytest.fixture(scope="module")
def client(granite):
    with serving({"granite": granite}, {"backend": "cpu"}) as served:
        yield served.client


def test_its_logits_equal_transformers(granite):
    tokens = logits.prose(granite)
    actual = logits.from_dunnock(granite, tokens, "cpu")
    assert logits.mean_kl(logits.from_transformers(granite, tokens), actual) < 1e-6


def ask(client, messages, **options):
    with client.chat.completions.stream(messages=messages, **GREEDY, **options) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize(
    ("strict", "choice"), [(False, "auto"), (True, "auto"), (False, "required")]
)
def test_the_tool_loop_ends_with_the_tools_answers(client, strict, choice):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [tool("weather", city, description="Today's weather.", strict=strict)]
    messages = [{"role": "user", "content": "What is the weather in Paris and in Oslo?"}]
    first = ask(client, messages, tools=tools, tool_choice=choice)
    assert (first.finish_reason, first.message.content or "") == ("tool_calls", "")
    calls = first.message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": c} for c in WEATHER]

    messages.append(first.message.model_dump(exclude_none=True))
    for call, city in zip(calls, WEATHER, strict=True):
        result = f"It is {WEATHER[city]} in {city}."
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    second = ask(client, messages, tools=tools)
    assert second.finish_reason == "stop"
    assert all(word in second.message.content for word in ("sunny", "snow"))


def test_a_suffix_makes_starcoders_prompt(client):
    """This version has the tokens for filling in the middle, but does not follow them."""

    def complete(**fields):
        body = GREEDY | {"max_tokens": 8, "logprobs": 0} | fields
        return client.post("/completions", body=body, cast_to=object)["choices"]

    before, after = "def area(", "):\n    return width * height\n"
    whole = f"<fim_prefix>{before}<fim_suffix>{after}<fim_middle>"
    [filled], [expected] = complete(prompt=before, suffix=after), complete(prompt=whole)
    assert filled["logprobs"]["token_logprobs"] == expected["logprobs"]["token_logprobs"]


def test_answers_together_equal_answers_alone(client):
    def answer(country):
        question = f"What is the capital of {country}? Answer in one sentence."
        return ask(client, [{"role": "user", "content": question}], logprobs=True)

    capitals = {"France": "Paris", "Norway": "Oslo", "Italy": "Rome", "Japan": "Tokyo"}
    with ThreadPoolExecutor(len(capitals)) as clients:
        together = list(clients.map(answer, capitals))
    for (country, capital), choice in zip(capitals.items(), together, strict=True):
        assert capital in choice.message.content
        assert choice.logprobs == answer(country).logprobs
