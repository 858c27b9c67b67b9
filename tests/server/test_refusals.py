import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dunnock.server.routes import ROUTES
from tests.server.serving import CHAT, HELLO, JSON, TEXT, error_of

GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "Hello", "max_tokens": 1},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 1},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
}
IMAGE = {"type": "image_url", "image_url": {"url": "picture.png"}}
EITHER = [
    *[("temperature", v) for v in (-1, "1", True, float("nan"), float("inf"), 10**400)],
    *[("n", v) for v in (0, 129, 1.5)],
    *[("stop", v) for v in ([""], [1], ["a"] * 65, "\ud800")],
    *[("stop_token_ids", v) for v in ([-1], [320], 5)],
    *[("logit_bias", v) for v in ({"-1": 1}, {"320": 1}, {"a": 1}, {"1": float("nan")}, [1])],
    *[("truncate_prompt_tokens", v) for v in (0, -2)],
    ("max_tokens", -2),
    ("seed", 2**64),
    ("priority", 2),
    ("model", "\udfff"),
    ("user", "\ud800"),
    ("stream_options", {"include_usage": 1}),
    ("response_format", {"type": "yaml"}),
]
BAD = [
    *[(path, *case) for path in (CHAT, TEXT) for case in EITHER],
    *[(TEXT, "prompt", v) for v in ("", [], [[]], [""], ["a", ""], None, 5, {}, "\ud800")],
    *[(TEXT, "prompt", v) for v in ([-1], [320], [[5], [320]], [5, "a"], [True], [1.0], [[[5]]])],
    (TEXT, "prompt", ["a"] * 2049),
    (TEXT, "logprobs", 21),
    (TEXT, "logprobs", True),
    (TEXT, "suffix", "end"),
    *[(CHAT, "messages", v) for v in ([], "Hi", ["Hi"], [{"role": "king", "content": "Hi"}])],
    *[(CHAT, "messages", [{"role": "user", "content": v}]) for v in ("\ud800", None, [IMAGE])],
    (CHAT, "tools", [{"type": "function", "function": {"name": "f g"}}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "reasoning_effort", "great"),
    (CHAT, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    (CHAT, "metadata", json.loads("[" * 65 + "]" * 65)),
    *[("/detokenize", "tokens", v) for v in ([-1], [320], "a", None)],
    *[("/tokenize", "prompt", v) for v in (None, 5, "\ud800")],
    ("/tokenize", "chat_template_kwargs", {"a": 1}),
    ("/v1/responses", "background", True),
    ("/v1/responses", "conversation", "conv_1"),
    ("/v1/responses", "metadata", {"a": "b", "c": 1}),
]


def post(served, path, body):
    return served.http.post(path, content=json.dumps(body), headers=JSON)


@pytest.mark.parametrize(("path", "name", "value"), BAD, ids=lambda value: ascii(value)[:24])
def test_a_bad_field_is_a_400_that_names_it_before_any_stream(served, path, name, value):
    stream = {"stream": True} if path in (CHAT, TEXT) else {}
    error = error_of(post(served, path, GOOD[path] | stream | {name: value}), 400)
    assert (error["param"], error["type"]) == (name, "invalid_request_error")
    assert post(served, path, GOOD[path]).status_code == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        (b'{"prompt": "a", "top_p": 1e999}', "not finite"),
        (b'{"prompt": "a", "\\ud800": 1}', "surrogate"),
        (b"[]", "JSON object"),
        (b"{}", "prompt is required"),
        (b"[" * 1_000_000, "nested over 64"),
        (b'{"prompt": "a", "stream": true, "prompt_logprobs": 1}', "stream"),
        (b'{"prompt": "%s", "n": 128, "echo": true, "logprobs": 20}' % (b"x" * 400), "1000000"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_body_is_a_400_with_its_cause(served, body, cause):
    assert cause in error_of(served.http.post(TEXT, content=body, headers=JSON), 400)["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_file_is_a_good_body(served, llm, encoding):
    body = '{\r\n\t"prompt": "café"\r\n}\r\n'.encode(encoding)
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    reply = served.http.post("/tokenize", content=body, headers=headers)
    assert reply.json()["tokens"] == llm.tokenizer.encode("café")


def test_what_clients_always_send_changes_nothing(served):
    body = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
    usual = {
        **dict.fromkeys(("stop", "seed", "n", "stream", "logprobs", "audio", "reasoning_effort")),
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "response_format": {"type": "text"},
        "user": "someone",
        "metadata": {"a": "b"},
        "store": False,
        "top_logprobs": 0,
        "priority": -1,
        "max_tokens": 5.0,
    }
    plain, full = (post(served, CHAT, each).json() for each in (body, body | usual))
    assert full["choices"] == plain["choices"]


def test_unknown_routes_and_methods_have_the_same_shape(served):
    assert error_of(served.http.get("/v1/nothing"), 404)["code"] == "route_not_found"
    assert error_of(served.http.get(CHAT), 405)["code"] == "method_not_allowed"


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-2, 3)
    | st.floats()
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("route", [r for r in ROUTES if r.path in GOOD], ids=lambda r: r.path)
@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(data=st.data())
def test_no_value_of_any_field_is_a_server_error(served, route, data):
    names = {*route.schema.model_fields, *route.schema.neutral, *route.schema.aliases}
    names |= {"structured_outputs", "reasoning", "think"}
    # These only take time.
    names -= {"max_tokens", "max_completion_tokens", "max_output_tokens"}
    change = data.draw(st.dictionaries(st.sampled_from(sorted(names)), VALUES, max_size=2))
    assert post(served, route.path, GOOD[route.path] | change).status_code in (200, 400)
