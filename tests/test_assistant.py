import enum
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from dunnock import LLM, Assistant, SamplingParams
from dunnock.errors import ContextLengthExceeded, InferenceError, InvalidRequest
from tests.talking import script, talker
from tests.tiny import TEMPLATE

GREEDY = SamplingParams(temperature=0, max_tokens=8)
ROOMY = SamplingParams(temperature=0, max_tokens=60)


class Mood(enum.Enum):
    GOOD = "good"
    BAD = 2


class Bird(BaseModel):
    wings: int = Field(ge=0, le=2)
    mood: Mood


@dataclass
class Nest:
    tree: Literal["oak", "ash"]
    is_full: bool


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(talker(tmp_path_factory.mktemp("model"), TEMPLATE), backend="reference") as llm:
        yield llm


def test_turn_keeps_the_exchange_and_ask_does_not(llm):
    assistant = Assistant(llm, GREEDY).system("Be brief").user("a").assistant("b")
    before = assistant.messages
    asked = [*before, {"role": "user", "content": "Why?"}]
    wanted = llm.chat(asked, GREEDY)
    assert (assistant.ask("Why?").text, assistant.messages) == (wanted.text, before)
    answer = assistant.turn("Why?")
    assert (answer.text, answer.reasoning, answer.is_complete) == (wanted.text, None, False)
    assert assistant.messages == [*asked, wanted.message]


def test_any_saved_state_can_be_returned_to(llm):
    assistant = Assistant(llm, GREEDY).system("Be brief")
    root = assistant.save()
    assistant.turn("Left")
    left, wanted = assistant.save(), assistant.ask("And?")
    assistant.rollback(root)
    assistant.turn("Right")
    assert assistant.ask("And?") != wanted
    assistant.rollback(left)
    assert assistant.ask("And?") == wanted


def test_a_long_text_is_computed_once(llm):
    def computed():
        stats = llm.stats()
        return stats.total_prompt_tokens - stats.cache_hit_tokens

    assistant = Assistant(llm, GREEDY).system("0123456789" * 100)
    questions = [f"Question {i}?" for i in range(6)]
    start, steps = computed(), llm.stats().total_steps
    answers = assistant.ask_many(questions)
    assert 1000 < computed() - start < 1000 + 6 * 50
    assert llm.stats().total_steps - steps < 3 * GREEDY.max_tokens
    start = computed()
    assistant.ask("Something else?")
    assert computed() - start < 50
    assert [assistant.ask(question) for question in questions] == answers
    assert assistant.ask_many([]) == []


def test_on_token_sees_each_piece_and_may_stop(llm):
    seen = []
    assistant = Assistant(llm, GREEDY, on_token=seen.append)
    assert assistant.ask("Hi").text == "".join(seen) != ""
    endless = SamplingParams(temperature=0, ignore_eos=True)
    answer = assistant.turn("Hi", endless, on_token=lambda piece: False)
    assert (answer.text, answer.is_complete) == (seen[0], False)
    assert assistant.messages[-1]["content"] == seen[0]
    assert llm.stats().active_count == 0


def test_choose_returns_the_option_itself(llm):
    assistant = Assistant(llm, ROOMY)
    assert assistant.choose("Well?", ["yes", "yes!"]) in ("yes", "yes!")
    assert assistant.choose("Well?", Mood) in list(Mood)
    assert assistant.choose("Well?", [Mood.BAD]) is Mood.BAD
    assert assistant.choose("Well?", range(3)) in (0, 1, 2)
    assert assistant.messages == []


def test_no_stop_cuts_a_value_short(llm):
    stops = {"stop": ["y", "["], "stop_token_ids": range(3, 320)}
    assistant = Assistant(llm, SamplingParams(temperature=0, **stops))
    assert assistant.choose("Well?", ["yes", "yet"]) in ("yes", "yet")
    assert assistant.json_ask("Which?", {"enum": [[1], [2]]}) in ([1], [2])


def test_json_ask_returns_a_value_of_the_type(llm):
    assistant = Assistant(llm, ROOMY)
    assert isinstance(assistant.json_ask("A bird?", Bird).mood, Mood)
    assert assistant.json_ask("A nest?", Nest).tree in ("oak", "ash")
    assert assistant.json_ask("Which?", {"enum": [[1], [2]]}) in ([1], [2])
    [nest] = assistant.json_ask("Nests?", Annotated[list[Nest], Field(min_length=1, max_length=1)])
    assert isinstance(nest, Nest)


def test_json_ask_never_returns_a_bad_value(llm):
    class Fussy(Bird):
        @field_validator("wings")
        @classmethod
        def never(cls, value):
            raise ValueError("no")

    with pytest.raises(InferenceError, match="cut the answer short"):
        Assistant(llm, GREEDY).json_ask("A bird?", Bird)
    with pytest.raises(InferenceError, match="not a valid Fussy"):
        Assistant(llm, ROOMY).json_ask("A bird?", Fussy)


def test_a_mistake_leaves_the_conversation_as_it_was(llm):
    assistant = Assistant(llm, GREEDY)
    with pytest.raises(ContextLengthExceeded):
        assistant.turn("0" * 5000)
    for mistake in (
        lambda: assistant.user(None),
        lambda: assistant.turn(["a"]),
        lambda: assistant.ask_many("abc"),
        lambda: assistant.choose("a", []),
        lambda: assistant.choose("a", [1, "1"]),
        lambda: assistant.json_ask("a", None),
        lambda: assistant.rollback([]),
        lambda: Assistant("model.gguf"),
    ):
        with pytest.raises(InvalidRequest):
            mistake()
    assert assistant.messages == []


def test_reasoning_and_a_template_that_wants_roles_to_alternate(template, tmp_path, monkeypatch):
    with LLM(talker(tmp_path, template("mistral")), backend="reference") as llm:
        script(monkeypatch, llm.tokenizer, "[THINK]Hm[/THINK]Yes")
        answer = Assistant(llm).user("A long text").ask("Is it long?")
    assert (answer.reasoning, answer.text, answer.is_complete) == ("Hm", "Yes", True)


@pytest.mark.heavy
def test_the_real_model_answers_from_a_text(smollm):
    @dataclass
    class Place:
        city: str

    with LLM(smollm, precision="q8_0") as llm:
        assistant = Assistant(llm, ROOMY).system("Anna lives in Paris. Her car is red.")
        assert "Paris" in assistant.ask("Where does Anna live?").text
        assert assistant.json_ask("Which city does Anna live in?", Place) == Place("Paris")
