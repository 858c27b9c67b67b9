"""What a schema's grammar admits, beside validators that share none of our code."""

import datetime
import enum
import itertools
import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, StringConstraints, TypeAdapter

from dunnock import LLM, SamplingParams, Tokenizer
from dunnock.sampling.grammars import grammar_of
from dunnock.sampling.matcher import compile_grammar
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tools.gemma import GEMMA
from dunnock.text.tools.in_json import HERMES
from dunnock.text.tools.in_python import LFM
from dunnock.text.tools.offers import read_tools
from dunnock.text.tools.qwen_xml import QWEN_XML
from dunnock.warning import collecting_warnings
from tests.sampling.test_constraints import SHORT, SMALL, check, record, walk
from tests.text.test_reply import read
from tests.text.vocabularies import byte_level, write_folder

YES = {"type": "boolean"}
LOOSE = {"type": "object", "properties": dict.fromkeys("abcd", YES), "required": ["b", "d"]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(write_folder(tmp_path_factory.mktemp("tokens"), byte_level()))


def admits(tokenizer, text, reply=None, **constraint):
    grammar = grammar_of(SamplingParams(**constraint), reply or ReplyFormat(), tokenizer)
    matcher = compile_grammar(grammar, tokenizer).copy()._matcher
    tokens = tokenizer.encode(text, add_special=False)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def warnings_of(tokenizer, schema):
    with collecting_warnings(is_strict=False) as found:
        admits(tokenizer, "", json_schema=schema)
    return " ".join(found.values())


def orders():
    return [keys for n in range(5) for keys in itertools.product("abcd", repeat=n)]


def text_of(keys):
    return "{" + ", ".join(f'"{key}": true' for key in keys) + "}"


@pytest.mark.parametrize(
    ("schema", "around"),
    [
        (LOOSE, "%s"),
        ({"type": "array", "items": {"$ref": "#/$defs/x"}, "$defs": {"x": LOOSE}}, "[%s]"),
        (record(x={"anyOf": [record(a=SMALL), LOOSE]}), '{"x": %s}'),
        (record(x=LOOSE | {"type": ["null", "object"]}), '{"x": %s}'),
        ({"prefixItems": [YES, {"allOf": [LOOSE]}], "items": False}, "[true, %s]"),
        (LOOSE | {"type": ["string", "object", "null"]}, "%s"),
        (LOOSE | {"minProperties": 1}, "%s"),
        ({"type": "object", "$ref": "#/$defs/x", "$defs": {"x": LOOSE}}, "%s"),
        (
            {
                "allOf": [
                    {"properties": {"a": YES}},
                    record(b=YES),
                    {"properties": {"c": YES}},
                    record(d=YES),
                ]
            },
            "%s",
        ),
    ],
)
def test_optional_keys_come_anywhere_and_required_ones_in_order(tokenizer, schema, around):
    for keys in orders():
        is_right = len(set(keys)) == len(keys) and [k for k in keys if k in "bd"] == ["b", "d"]
        assert admits(tokenizer, around % text_of(keys), json_schema=schema) == is_right, keys
    assert not warnings_of(tokenizer, schema)


@pytest.mark.parametrize("form", [HERMES, QWEN_XML, LFM, GEMMA])
def test_a_tools_arguments_come_in_any_order(tokenizer, form):
    tools = read_tools([{"name": "f", "parameters": LOOSE, "strict": True}])
    reply = ReplyFormat(calls=form, tools=tools, must_call=True)
    for keys in (keys for keys in orders() if len(set(keys)) == len(keys)):
        body = form.write("f", dict.fromkeys(keys, True))
        if form is GEMMA:
            body = f"call:f{{{','.join(f'{key}:true' for key in keys)}}}"
        text = form.opener + body.join(form.brackets or ("", "")) + form.closer
        assert admits(tokenizer, text, reply) == ({"b", "d"} <= set(keys)), text


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "nullable": True},
        {"type": "string", "minLength": 1, "maxLength": 40},
        {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}], "title": "Old"},
    ],
)
def test_qwens_strings_keep_their_quotes_under_a_grammar(tokenizer, schema):
    parameters = record(old=schema) | {"$defs": {"text": {"type": "string", "maxLength": 40}}}
    tools = [{"name": "f", "parameters": parameters, "strict": True}]
    reply = ReplyFormat(calls=QWEN_XML, tools=read_tools(tools), must_call=True)
    for value in ('"a"', "a", "12", "a </parameter> b\n<parameter=old>", None, "x" * 41):
        text = f"<tool_call>{QWEN_XML.write('f', {'old': value})}</tool_call>"
        if value is None and "minLength" in schema:
            value = "null"
        assert admits(tokenizer, text, reply) == (value != "x" * 41 or "nullable" in schema)
        assert read([text], tools, calls=QWEN_XML)[2] == [("f", {"old": value})]


def test_other_keys_never_repeat_a_listed_one(tokenizer):
    schema = LOOSE | {"additionalProperties": YES}
    assert admits(tokenizer, text_of("bdxayc"), json_schema=schema)
    assert not admits(tokenizer, text_of("abdxa"), json_schema=schema)


def test_too_many_optional_keys_keep_their_order_with_a_warning(tokenizer):
    schema = {"type": "object", "properties": dict.fromkeys(map(str, range(70)), YES)}
    assert admits(tokenizer, text_of("12"), json_schema=schema)
    assert "schema's order" in warnings_of(tokenizer, schema)


def test_an_optional_key_that_nothing_fits_is_no_reason_to_refuse(tokenizer):
    named = {"a": YES, "b": {"type": "integer", "minimum": 3, "maximum": 1}, "c": {"not": {}}}
    assert admits(tokenizer, text_of("a"), json_schema={"type": "object", "properties": named})


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(BaseModel):
    size: Literal[1, 2] = 1
    tall: bool = False
    left: "Tree | None" = None


class Square(BaseModel):
    kind: Literal["square"]
    filled: bool = False


class Circle(BaseModel):
    kind: Literal["circle"]


@pytest.mark.parametrize(
    "kind",
    [
        set[Colour],
        Annotated[frozenset[Literal[1, 12, 3]], Field(min_length=1, max_length=2)],
        dict[Colour, bool],
        dict[Annotated[str, StringConstraints(pattern="^(en|fr)$")], bool],
        tuple[bool, Square],
        Annotated[list[Square], Field(min_length=2, max_length=3)],
        Annotated[Square | Circle, Field(discriminator="kind")],
        *(Path, bytes, UUID, UUID4, Tree, datetime.date, datetime.time, datetime.datetime),
    ],
    ids=str,
)
def test_pydantic_reads_what_its_schema_allows(tokenizer, kind):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    assert not warnings_of(tokenizer, schema)
    for seed in range(15):
        text = walk(tokenizer, schema, seed)
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text, object_pairs_hook=without_repeats), schema)


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@pytest.mark.parametrize(
    "schema",
    [
        record(a={"anyOf": [{"not": {}}, SHORT]}),
        record(a={"oneOf": [YES, {"$ref": "#/$defs/a~1b"}]}) | {"$defs": {"a/b": SHORT}},
        record(a={"oneOf": [SHORT, YES]}, b={"$ref": "#/properties/a/oneOf/1"}),
        record(a={"$ref": "#mark"}) | {"$defs": {"x": YES | {"$anchor": "mark"}}},
        record(name=SHORT) | {"patternProperties": {"^nam[e]$": {"minLength": 2}}},
        record(a={"type": "string", "format": "starts_with", "pattern": "^ab.?$"}),
        record(a={"type": "string", "format": "date", "pattern": "^2023-02"}),
    ],
)
def test_these_are_enforced_with_no_warning(tokenizer, schema):
    assert not warnings_of(tokenizer, schema)
    for seed in range(10):
        check(walk(tokenizer, schema, seed), schema)


@pytest.mark.parametrize(
    ("schema", "named", "right", "wrong"),
    [
        (TypeAdapter(set[int]).json_schema(), "uniqueItems", [1, 2], ["a"]),
        (TypeAdapter(Decimal).json_schema() | {"maxlength": 3}, "maxlength", "1.5", True),
        ({"type": "string", "format": "colour"}, "format colour", "red", 1),
        (
            {"type": "string", "format": "email", "pattern": "^(?!-)[a-c@.]+$"},
            "(?!-)",
            "a@b.c",
            "ab",
        ),
        ({"type": "string", "pattern": r"^(a|b)\1\b$"}, "back-reference", "aa", "ca"),
        ({"type": "string", "pattern": "^{a}$"}, "syntax", "{a}", 1),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1.5, "a"),
        ({"oneOf": [record(a={"enum": [1, 2]}), record(a={"const": 1})]}, "oneOf", {"a": 2}, {}),
        ({"type": "integer", "not": {"const": 1}}, "keyword not", 2, "a"),
        ({"type": "object", "patternProperties": {"^x": YES}}, "twice", {"x1": True}, {"x": 1}),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, "twice", {"ab": 1}, {"abc": 1}),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_holds(
    tokenizer, schema, named, right, wrong
):
    assert named in warnings_of(tokenizer, schema)
    assert admits(tokenizer, json.dumps(right), json_schema=schema)
    assert not admits(tokenizer, json.dumps(wrong), json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "STRING"}, "a"),
        ({"enum": ["a"]}, "a"),
        (LOOSE, {"b": True, "a": True, "d": True}),
        ({"$ref": "#/definitions/x", "definitions": {"x": YES}}, True),
    ],
)
def test_nullable(tokenizer, schema, value):
    for each in (value, None):
        assert admits(tokenizer, json.dumps(each), json_schema=schema | {"nullable": True})
    assert not admits(tokenizer, "null", json_schema=schema | {"nullable": False})


def test_a_date_is_in_the_calendar(tokenizer):
    years, days = (0, 1, 4, 400, 1900, 2000, 2023, 2024), (0, 1, 28, 29, 30, 31, 32)
    for year, month, day in itertools.product(years, range(14), days):
        text = f"{year:04}-{month:02}-{day:02}"
        is_real = jsonschema.FormatChecker().conforms(text, "date")
        assert admits(tokenizer, f'"{text}"', json_schema={"format": "date"}) == is_real, text
    moment = {"type": "string", "format": "date-time"}
    assert admits(tokenizer, '"2024-02-29T23:59:59.5+01:00"', json_schema=moment)
    assert not admits(tokenizer, '"2023-02-29T00:00:00Z"', json_schema=moment)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "age", [{"type": "string"}, {"type": ["string", "null"]}, {"enum": ["13", "31", None]}]
)
def test_a_number_in_a_string_is_written_as_the_tokenizer_would(smollm, age):
    params = SamplingParams(json_schema=record(name=SHORT, age=age), temperature=0, max_tokens=40)
    with LLM(smollm) as llm:
        prompt = [{"role": "user", "content": "Anna is 31. Give her name and age as JSON."}]
        answer = llm.chat(prompt, params)
        assert answer.token_ids == llm.tokenizer.encode(answer.text, add_special=False)
    assert json.loads(answer.text) == {"name": "Anna", "age": "31"}


def test_no_token_splits_forced_text_as_the_tokenizer_never_would(tokenizer):
    grammar = grammar_of(SamplingParams(regex="12[0-9]"), ReplyFormat(), tokenizer)
    allowed = compile_grammar(grammar, tokenizer).copy().allowed().nonzero()[0]
    assert {tokenizer.decode([token]) for token in allowed} == {"12", "123"}


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [(r"^[^[\]]+$", "a", "["), ("^[a-c&&[^b]]+$", "ac", "b"), (r"^\<[\>a]\>$", "<a>", "a")],
)
def test_a_class_is_read_as_in_rust_or_else_as_in_javascript(tokenizer, pattern, right, wrong):
    assert admits(tokenizer, json.dumps(right), json_schema={"pattern": pattern})
    assert not admits(tokenizer, json.dumps(wrong), json_schema={"pattern": pattern})


@pytest.mark.parametrize(
    ("schema", "wrong"),
    [
        ({"propertyNames": {"enum": ["a", "bb"], "maxLength": 1}}, {"bb": 1}),
        ({"propertyNames": {"pattern": "^(a|bb)$", "maxLength": 1}}, {"bb": 1}),
        ({"propertyNames": {"pattern": ["a"]}}, {"b": 1}),
        ({"items": {"type": "string", "enum": ["a", 1]}, "uniqueItems": True}, [1]),
        ({"oneOf": [record(a={"const": n}) | {"type": ["object", "null"]} for n in (1, 2)]}, None),
    ],
)
def test_no_wrong_value_is_admitted_in_silence(tokenizer, schema, wrong):
    is_admitted = admits(tokenizer, json.dumps(wrong), json_schema=schema)
    assert warnings_of(tokenizer, schema) or not is_admitted


def test_a_part_with_many_uses_is_rewritten_once(tokenizer):
    """Each of these would take minutes otherwise."""
    named = patterned = YES
    for _ in range(25):
        named = {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": named}
        patterned = {"patternProperties": {"^[ab]$": patterned}}
    wide = {"anyOf": [{"const": number} for number in range(5000)]}
    used = {"anyOf": [LOOSE, *[{"$ref": "#/$defs/x"}] * 5000], "$defs": {"x": wide}}
    for schema in (named, patterned, used):
        assert grammar_of(SamplingParams(json_schema=schema), ReplyFormat(), tokenizer)


def test_keys_are_free_where_one_of_them_is_required(tokenizer):
    schema = LOOSE | {"anyOf": [{"required": ["a"]}, {"required": ["c"]}]}
    for keys in orders():
        is_right = 2 < len(set(keys)) == len(keys) and [k for k in keys if k in "bd"] == ["b", "d"]
        assert admits(tokenizer, text_of(keys), json_schema=schema) == is_right, keys


def test_a_lone_optional_key_may_follow_an_unlisted_one(tokenizer):
    schema = {"properties": {"a": YES}, "additionalProperties": True}
    assert admits(tokenizer, text_of("xa"), json_schema=schema)


def test_merging_recursive_objects_ends(tokenizer):
    parts = {name: {"properties": {"n": {"$ref": f"#/$defs/{name}"}}} for name in "ab"}
    schema = {"allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": parts}
    assert grammar_of(SamplingParams(json_schema=schema), ReplyFormat(), tokenizer)


def test_a_wide_union_keeps_its_order_rather_than_fail_in_mid_answer(tokenizer):
    keys = dict.fromkeys("abcdefghij", YES)
    options = [{"properties": {"t": {"const": n}} | keys, "required": ["t"]} for n in range(100)]
    schema = record(n=YES, v={"anyOf": options})
    assert admits(tokenizer, '{"n": true, "v": {"t": 1, "c": true}}', json_schema=schema)
    assert "schema's order" in warnings_of(tokenizer, schema)
