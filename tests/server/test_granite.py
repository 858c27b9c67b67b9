"""The published Granite, beside transformers, and served to real clients as a user would."""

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
def served(granite):
    with serving({"granite": granite}, {"backend": "cpu"}) as served:
        yield served


@pytest.fixture
def client(served):
    return served.client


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


def test_a_coding_agents_second_turn_is_served_from_the_prefix_cache(served):
    """The shape is a real agent's, but its first prompt is about a tenth as long."""
    path = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    jobs = {
        "read_file": "Read a file.",
        "list_folder": "List a folder.",
        "remove": "Delete a file.",
    }
    tools = [{"name": name, "description": job, "input_schema": path} for name, job in jobs.items()]
    rules = "".join(f"Rule {n}: keep function number {n} short, and test it.\n" for n in range(70))
    messages = [{"role": "user", "content": "Read the file notes.txt, and tell me the password."}]

    def turn(number):
        billing = f"x-anthropic-billing-header: cc_version=2.1.7; cch={number:05};"
        system = [{"type": "text", "text": text} for text in (billing, rules)]
        system[-1]["cache_control"] = {"type": "ephemeral"}
        fields = {"model": "claude-any", "max_tokens": 32000, "thinking": {"type": "adaptive"}}
        fields["extra_body"] = {"temperature": 0, "undocumented": {"turn": number}}
        with served.anthropic.beta.messages.stream(
            system=system, messages=messages, tools=tools, **fields
        ) as stream:
            return stream.get_final_message()

    first = turn(1)
    call = first.content[-1]
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "read_file",
        {"path": "notes.txt"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "The password is heron."}
    messages.append({"role": "assistant", "content": [block.to_dict() for block in first.content]})
    messages += [{"role": "user", "content": [result]}, {"role": "system", "content": "Be brief."}]
    second = turn(2)
    assert second.stop_reason == "end_turn" and "heron" in second.content[0].text
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert prompt > 1000 and second.usage.cache_read_input_tokens > prompt - 32


def test_ollamas_client_calls_a_python_function(served):
    def weather(city: str):
        """Today's weather."""

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    options = {"tools": [weather], "options": {"temperature": 0, "num_predict": 80}}
    messages.append(served.ollama.chat("granite", messages, **options).message)
    assert messages[-1].tool_calls[0].function.arguments == {"city": "Oslo"}
    messages.append({"role": "tool", "content": "It is snowing."})
    assert "snow" in served.ollama.chat("granite", messages, **options).message.content
