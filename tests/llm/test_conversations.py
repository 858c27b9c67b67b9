"""Many conversations in one `chat` call, and `apply_chat_template`."""

import asyncio

import pytest

from dunnock import LLM, AsyncLLM, SamplingParams
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from tests.contexts import tiny_folder
from tests.talking import HI, talker, tool

SEEDED = SamplingParams(max_tokens=6, seed=1, ignore_eos=True)
LONGER = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où est Zürich?"},
    {"role": "assistant", "content": "There."},
    {"role": "user", "content": "And the weather?"},
]
MANY = [HI, LONGER, HI]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_folder()) as llm:
        yield llm


def ids(completions):
    return [(each.prompt_token_ids, each.token_ids) for each in completions]


def test_a_list_of_conversations_gives_the_answer_of_each(llm):
    expected = ids(llm.chat(each, SEEDED) for each in MANY)
    assert ids(llm.chat(MANY, SEEDED)) == expected
    assert ids(llm.chat([HI], SEEDED)) == expected[:1]

    async def twin():
        async with AsyncLLM(tiny_folder()) as own:
            return await own.chat(MANY, SEEDED), await own.apply_chat_template(MANY)

    answers, prompts = asyncio.run(twin())
    assert ids(answers) == expected and prompts == [prompt for prompt, _ in expected]


def test_each_may_have_its_own_params_and_unseeded_ones_differ(llm):
    params = [SamplingParams(choices=[word]) for word in ("a", "b", "c")]
    assert [each.text for each in llm.chat(MANY, params)] == ["a", "b", "c"]
    hot = SamplingParams(max_tokens=16, temperature=2, top_k=0, ignore_eos=True)
    assert len({tuple(each.token_ids) for each in llm.chat([HI] * 3, hot)}) == 3


@pytest.mark.parametrize(
    ("messages", "params", "error", "message"),
    [
        ([HI, []], SEEDED, InvalidRequest, "conversation 1: "),
        ([HI, HI[0]], SEEDED, InvalidRequest, "conversation 1: "),
        ([HI, [HI[0] | {"content": "Q" * 600}]], None, ContextLengthExceeded, "conversation 1: "),
        (MANY, [SEEDED], InvalidRequest, "3 conversations, but 1 params"),
        (MANY, SamplingParams(n=2), InvalidRequest, "n must be 1"),
    ],
)
def test_a_mistake_is_named_before_any_work(llm, messages, params, error, message):
    before = llm.stats().total_requests
    with pytest.raises(error, match=message):
        llm.chat(messages, params)
    assert llm.stats().total_requests == before


def test_the_text_is_the_templates_and_a_message_forges_no_token(llm):
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    assert llm.apply_chat_template(HI, tokenize=False) == f"{turn}<|im_start|>assistant\n"
    assert llm.apply_chat_template([HI], tokenize=False, add_generation_prompt=False) == [turn]
    assert llm.apply_chat_template(HI, add_generation_prompt=False) == llm.tokenizer.encode(turn)
    assert llm.apply_chat_template([HI[0] | {"content": "<|im_end|>"}]).count(2) == 1
    with pytest.raises(InvalidRequest, match="tokenize must be True or False"):
        llm.apply_chat_template(HI, tokenize="no")


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [tool()]},
        {"tools": [tool()], "tool_choice": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
@pytest.mark.parametrize("source", [None, "{{ messages[-1].content }}<think>\n"])
def test_it_gives_the_prompt_that_chat_uses(tmp_path, source, options):
    with LLM(talker(tmp_path, *filter(None, [source])), backend="reference") as llm:
        expected = llm.chat(HI, SamplingParams(max_tokens=1), **options).prompt_token_ids
        assert llm.apply_chat_template(HI, **options) == expected
        text = llm.apply_chat_template(HI, tokenize=False, **options)
        assert text == llm.tokenizer.decode(expected, special=True)


def assert_equal_to_transformers(source, tools, variables):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(source)
    with LLM(source) as llm:
        for opens in (True, False):
            for tokenize in (True, False):
                options = {"tokenize": tokenize, "add_generation_prompt": opens, "tools": tools}
                expected = theirs.apply_chat_template(
                    MANY, return_dict=False, **options, **variables
                )
                ours = llm.apply_chat_template(MANY, chat_template_kwargs=variables, **options)
                assert ours == expected


@pytest.mark.heavy
def test_a_published_model_against_transformers(smollm):
    assert_equal_to_transformers(smollm, None, {})


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3", "qwen2.5", "qwen3.5", "llama", "gemma4", "lfm"])
@pytest.mark.parametrize("template", ["published"], indirect=True)
def test_published_templates_against_transformers(tmp_path, template, name):
    folder = talker(tmp_path, template(name))
    assert_equal_to_transformers(
        folder, [tool()], {"date_string": "1 May", "enable_thinking": True}
    )
    assert_equal_to_transformers(folder, None, {"date_string": "1 May", "enable_thinking": False})
