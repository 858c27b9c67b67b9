import random

import pytest

from dunnock.text.tokenizer.stream import TextStream
from dunnock.text.tokenizer.tokenizer import Tokenizer
from tests.text.vocabularies import TEXTS, byte_level, sentencepiece, write_folder


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request, tmp_path_factory):
    return Tokenizer.load(write_folder(tmp_path_factory.mktemp("tokenizer"), request.param()))


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def test_a_prompt_and_its_continuation_join_to_the_text_wherever_it_is_cut(tokenizer):
    for text in TEXTS:
        ids = tokenizer.encode(text, parse_special=False)
        for cut in range(len(ids)):
            start = tokenizer.decode(ids[:cut]).rstrip("\ufffd")
            assert (
                start + "".join(pieces(TextStream(tokenizer, prompt=ids[:cut]), ids[cut:])) == text
            )


def test_any_tokens_stream_to_what_they_decode_to(tokenizer):
    chance = random.Random(0)
    for _ in range(500):
        ids = chance.choices(range(len(tokenizer)), k=chance.randint(0, 30))
        assert "".join(pieces(TextStream(tokenizer), ids)) == tokenizer.decode(ids)


def test_stop_strings_agree_with_searching_the_whole_text(tokenizer):
    chance = random.Random(0)

    def words(least, most):
        return "".join(chance.choices("the🦩 ", k=chance.randint(least, most)))

    for _ in range(300):
        stops = [words(1, 3) for _ in range(chance.randint(0, 3))]
        assert_stops_as_a_search(tokenizer, words(0, 30), stops, chance.randint(0, 4))


def assert_stops_as_a_search(tokenizer, text, stops, min_tokens):
    ids = tokenizer.encode(text)
    wanted, stopped = text, False
    free = len(tokenizer.decode(ids[:min_tokens]).rstrip("\ufffd"))
    for count in range(len(ids) + 1):
        seen = tokenizer.decode(ids[:count])
        for start in range(len(seen)):
            if not stopped and any(
                seen.startswith(s, start) and start + len(s) > free for s in stops
            ):
                wanted, stopped = seen[:start], True
    stream = TextStream(tokenizer, stops, min_tokens=min_tokens)
    assert ("".join(pieces(stream, ids)), stream.stopped) == (wanted, stopped)


def test_text_is_held_only_while_it_may_be_a_stop_string(tokenizer):
    ids = tokenizer.encode("xacab")[-5:]
    assert pieces(TextStream(tokenizer, ["abc"]), ids) == ["x", "", "ac", "", "", "ab"]
