import json
import re
import subprocess
import sys
from dataclasses import replace
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field

from dunnock import LLM, SamplingParams, Tokenizer
from dunnock.engine.request import prompt_requests
from dunnock.errors import InvalidRequest
from dunnock.sampling.grammars import grammar_of
from dunnock.sampling.matcher import compile_grammar
from dunnock.sampling.params import resolve
from dunnock.sampling.sampler import Sampler
from dunnock.text.chat.reply import ReplyFormat
from tests.text.vocabularies import byte_level, sentencepiece, unigram, write_folder
from tests.tiny import tiny_model

SHORT = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool | None = None


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


PERSON = record(full_name=SHORT, age_in_years=SMALL)
SCHEMAS = [
    PERSON,
    record(title={"enum": ["é", 1, None]}, description={"const": [1, {"title": "🦩"}]}),
    record(a={"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"}, b={"type": ["boolean", "null"]}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    {"type": "array", "items": SMALL | {"multipleOf": 7}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False},
    record(value={"type": "boolean"}, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"allOf": [record(a=SMALL), record(b=SHORT)], "maxProperties": 2},
    {"type": "object", "additionalProperties": False},
    Home.model_json_schema(),
    record(kind={"const": "cat", "enum": ["cat"]}),
]
OPEN_SCHEMAS = [
    {"type": "object"},
    record(story={"type": "string", "maxLength": 100_000}),
    record(x={"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}),
]
PATTERNS = [
    ({"regex": r"^(\d{2}/){2}[é🦩]x?$"}, r"(\d{2}/){2}[é🦩]x?"),
    ({"choices": ["yes", "yes sir", ' "né"\n\x7f', ""]}, 'yes|yes sir| "né"\n\x7f|'),
    ({"choices": ["<|im_end|> said"]}, r"<\|im_end\|> said"),
    ({"grammar": 'start: "(" N ("," N)~0..2 ")"\nN: /[1-9]/'}, r"\([1-9](,[1-9]){0,2}\)"),
    ({"grammar": '\ufeffroot ::= w "s\\u00e9" # c\r\nw ::= [q-t]{1,4}\r\n'}, "[q-t]{1,4}sé"),
    ({"grammar": 'root ::= "[" root "]" | "x" | "y" | "z"'}, r"\[*[xyz]\]*"),
    ({"grammar": 'root ::= start A a\nstart ::= 1-a\n1-a ::= "w"\nA ::= "x"\na ::= "y"'}, "wxy"),
    ({"grammar": 'root ::= "\\[\t\\xe9\\"#" [a&&b] [+--] [/\\]-]'}, r'\[\té"#[a&b][+,-][]/-]'),
    ({"grammar": 'root ::= ("a"{ 1, 2 })? ( | "b")\n  | "c"{2} [^\\x00-~]'}, "a{,2}b?|cc[^\0-~]"),
]
BAD = [
    ({"json_schema": {"type": "text"}}, "type: text"),
    ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "minimum"),
    ({"json_schema": {"$ref": "other.json"}}, r"\$ref"),
    ({"json_schema": {"$ref": "#/$defs/none"}}, "none"),
    ({"json_schema": {"$ref": "#"}}, "no text"),
    ({"json_schema": {"properties": {"a": "string"}}}, "properties/a must be a schema"),
    ({"json_schema": {"properties": []}}, "properties"),
    ({"json_schema": '{"maximum": NaN}'}, "JSON"),
    ({"json_schema": '{"items":' * 100 + "{}" + "}" * 100}, "nested"),
    ({"json_schema": {"properties": dict.fromkeys(map(str, range(401)), True)}}, "401 optional"),
    ({"json_schema": record(**dict.fromkeys(map(str, range(5001)), True))}, "5001 properties"),
    ({"regex": "(a"}, "unclosed group"),
    ({"grammar": "root ::= missing"}, "missing"),
    ({"grammar": "root ::= " + "(" * 5000}, "deeply nested"),
    ({"grammar": 'root ::= "a"{1 2}'}, "not GBNF"),
    ({"grammar": 'rule ::= "a"'}, "no rule named root"),
    ({"grammar": 'root ::= a\na ::= "open'}, "line 2"),
    ({"grammar": 'root ::= "\\ud800"'}, "no character"),
    ({"grammar": 'root ::= "\\q"'}, "q stands for"),
    ({"regex": "(" * 20 + "[a-z]" + "){0,9}" * 20}, "too complex"),
    ({"grammar": "start: missing"}, "missing"),
    ({"grammar": "start: a\na[temperature=2]: /x/"}, "temperature"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("constrained"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="reference") as llm:
        yield llm


def hot(**settings):
    return SamplingParams(**{"temperature": 2, "top_k": 0, "top_p": 1, "seed": 0} | settings)


def check(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_random_model_fits_a_schema(llm, schema):
    for answer in llm.generate("Hello", hot(json_schema=schema, n=6)):
        assert answer.finish_reason == "stop"
        check(answer.text, schema)
        assert "\n" not in answer.text


@pytest.mark.parametrize(("constraint", "pattern"), PATTERNS)
def test_a_random_model_fits_a_pattern(llm, constraint, pattern):
    for answer in llm.generate("Hello", hot(n=8, **constraint)):
        assert answer.finish_reason == "stop"
        assert re.fullmatch(pattern, answer.text)


@pytest.mark.parametrize(("constraint", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_constraint_is_refused_with_its_cause(llm, constraint, cause):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        llm.generate("Hello", SamplingParams(**constraint))
    assert [caught.value.param] == list(constraint)


def test_a_dot_in_gbnf_is_any_character(llm):
    [newline] = llm.tokenizer.encode("\n")
    [answer] = llm.generate("Hello", hot(grammar="root ::= .", logit_bias={newline: 100}))
    assert answer.text == "\n"


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    rules = "".join(f"r{n}: r{n + 1}\n" for n in range(12_000))
    links = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(6000)}
    for constraint in (
        {"grammar": f'start: r0\n{rules}r12000: "null"'},
        {"json_schema": {"$ref": "#/$defs/0", "$defs": links | {"6000": {"type": "null"}}}},
    ):
        assert llm.generate("Hello", hot(**constraint))[0].text == "null"


def test_two_constraints_are_refused():
    with pytest.raises(InvalidRequest, match="regex and choices"):
        SamplingParams(regex="a", choices=["a"])


def test_each_request_of_a_batch_has_its_own_constraint_even_when_preempted(llm, folder):
    params = [
        hot(json_schema=PERSON, logprobs=1),
        hot(max_tokens=110, ignore_eos=True),
        hot(json_schema=SCHEMAS[3]),
    ]
    params += [hot(regex="([ab]00){40}", logprobs=0)]
    alone = [llm.generate("Hello", each)[0] for each in params]
    with LLM(folder, backend="reference", kv_cache_tokens=128, speculate="off") as tight:
        together = tight.generate(["Hello"] * len(params), params)
        assert tight.stats().preemptions
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]
    for first, second in ((alone[i].logprobs, together[i].logprobs) for i in (0, 3)):
        assert [e.logprob for e in first] == pytest.approx([e.logprob for e in second], abs=2e-2)


@pytest.mark.parametrize("logprobs", [None, 2])
def test_forced_tokens_take_one_step(llm, logprobs):
    before = llm.stats().total_steps
    params = hot(regex="[ab] 0123456789 0123456789[cd]", logprobs=logprobs)
    [answer] = llm.generate("Hello", params)
    assert (len(answer.token_ids), llm.stats().total_steps - before) == (24, 2)


def test_logprobs_are_the_models_own(llm):
    [answer] = llm.generate("Hello", hot(json_schema=PERSON, logprobs=2, prompt_logprobs=0))
    whole = answer.prompt_token_ids + answer.token_ids
    [scored] = llm.generate([whole], SamplingParams(max_tokens=0, prompt_logprobs=2))
    wanted = scored.prompt_logprobs[len(answer.prompt_token_ids) :]
    assert [entry.token_id for entry in answer.logprobs] == answer.token_ids
    for got, own in zip(answer.logprobs, wanted, strict=True):
        assert (got.logprob, got.top[0][1]) == pytest.approx((own.logprob, own.top[0][1]), abs=2e-2)


@pytest.mark.parametrize("logprobs", [None, 0])
def test_max_tokens_cuts_forced_tokens(llm, logprobs):
    for most, ending in ((1, "length"), (4, "length"), (5, "stop")):
        [answer] = llm.generate("Hello", hot(choices=["01234"], max_tokens=most, logprobs=logprobs))
        assert (answer.text, answer.finish_reason) == ("01234"[:most], ending)


@pytest.mark.parametrize("setting", [{"min_tokens": 50}, {"ignore_eos": True}])
def test_an_answer_that_may_not_end_goes_as_far_as_its_grammar(llm, setting):
    params = hot(regex="1{1,9}", logit_bias={2: 100})
    assert llm.generate("Hello", params)[0].text == "1"
    assert llm.generate("Hello", replace(params, **setting))[0].text == "1" * 9


@pytest.mark.parametrize("share", [0.01, 0.99])
def test_a_mask_acts_before_top_k_and_top_p(share):
    chance = np.random.default_rng(0)
    for seed in range(20):
        logits, allowed = chance.normal(size=9000).astype(np.float32), chance.random(9000) < share
        params = resolve(SamplingParams(seed=seed, top_k=5), SamplingParams(), len(logits))
        sampler = Sampler(params, prompt=[0], end_tokens=frozenset())
        wanted = sampler.sample(np.where(allowed, logits, np.float32(-1e4)))
        assert sampler.sample(logits, allowed) == wanted


def walk(tokenizer, schema, seed):
    """The text of a random path through the grammar."""
    chance = np.random.default_rng(seed)
    grammar = grammar_of(SamplingParams(json_schema=schema), ReplyFormat(), tokenizer)
    matcher, tokens = compile_grammar(grammar, tokenizer).copy(), []
    while not matcher.is_complete:
        token = int(chance.choice(matcher.allowed().nonzero()[0]))
        tokens += [token, *matcher.accept(token)]
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    "document", [byte_level(), sentencepiece(), sentencepiece("first"), unigram()]
)
def test_every_kind_of_tokenizer(tmp_path, document):
    tokenizer = Tokenizer.load(write_folder(tmp_path, document))
    for seed in range(10):
        check(walk(tokenizer, PERSON, seed), PERSON)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "deepseek-coder"])
def test_vocabularies_from_gguf(shared_data, name):
    tokenizer = Tokenizer.load(shared_data / "vocab" / f"{name}.gguf")
    for seed, schema in enumerate(SCHEMAS):
        check(walk(tokenizer, schema, seed), schema)


def test_a_grammar_is_compiled_once(llm):
    first, second = prompt_requests(
        llm.engine.context, ["a", "b"], [hot(json_schema=PERSON, seed=s) for s in (1, 2)]
    )
    assert first.grammar is second.grammar


def test_llguidance_loads_only_for_a_constraint(folder):
    program = (
        "import sys, dunnock\n"
        "llm = dunnock.LLM(sys.argv[1], backend='reference')\n"
        "llm.chat([{'role': 'user', 'content': 'Hi'}], dunnock.SamplingParams(max_tokens=1))\n"
        "assert 'llguidance' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True)


@pytest.mark.heavy
def test_the_real_model_fits_every_schema_at_high_temperature(smollm):
    schemas = SCHEMAS + OPEN_SCHEMAS
    params = [hot(json_schema=schema, n=16, max_tokens=120, temperature=1.5) for schema in schemas]
    with LLM(smollm, precision="q8_0") as llm:
        answers = llm.generate(["Here is some JSON: "] * len(schemas), params)
    finished = [(i // 16, a.text) for i, a in enumerate(answers) if a.finish_reason == "stop"]
    assert len(finished) >= 16 * len(SCHEMAS)
    for index, text in finished:
        check(text, schemas[index])
