"""A GBNF grammar admits exactly the texts that its rules derive, as in llama.cpp."""

import itertools
import random

import pytest

from dunnock import Tokenizer
from tests.sampling.test_schemas import admits
from tests.text.vocabularies import byte_level, write_folder

LONGEST = 5
SUMS = """root ::= sum "=" value "\\n"
sum ::= value ("+" value)*
value ::= digits | "(" sum ")"
digits ::= [0-9]+ gap
gap ::= [ \\n]*"""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(write_folder(tmp_path_factory.mktemp("tokens"), byte_level()))


def joined(first, second):
    return {a + b for a in first for b in second if len(a + b) <= LONGEST}


def derived(rules):
    """Every short text of `root`, by applying the rules until nothing new comes."""
    found = {name: set() for name in rules}
    while True:
        before = sum(map(len, found.values()))
        for name, options in rules.items():
            for option in options:
                texts = {""}
                for part, repeat in option:
                    own = found.get(part, {"a", "b"} if part == "[ab]" else {part.strip('"')})
                    more = set(own)
                    for _ in range(LONGEST * (repeat in ("*", "+"))):
                        more |= joined(more, own)
                    texts = joined(texts, more | ({""} if repeat in ("*", "?") else set()))
                found[name] |= texts
        if sum(map(len, found.values())) == before:
            return found["root"]


@pytest.mark.parametrize("seed", range(20))
def test_random_recursive_grammars(tokenizer, seed):
    chance = random.Random(seed)

    def option(*names):
        parts = chance.choices(
            ['"a"', '"b"', '"ab"', '"aab"', "[ab]", *names], k=chance.randint(1, 3)
        )
        return [(part, chance.choice(["", "", "*", "+", "?"])) for part in parts]

    rules = {"word": [option(), option()]}
    rules["root"] = [option("word"), [('"b"', ""), ("root", ""), *option("word", "root")]]
    source = "\n".join(
        f"{name} ::= " + " | ".join(" ".join(map("".join, each)) for each in options)
        for name, options in rules.items()
    )
    wanted = derived(rules)
    for length in range(LONGEST + 1):
        for text in map("".join, itertools.product("ab", repeat=length)):
            assert admits(tokenizer, text, grammar=source) == (text in wanted), (source, text)


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        (SUMS, "(2 +2)=4\n", "2 +2 =4"),
        (r'root ::= [a-c\-]+ "\-"', "a-b-", "d-"),
        (r"root ::= [a\-c]", "-", "b"),
        ('root ::= ("a" | "b"){2}{2}? "c"', "abbac", "abc"),
        ('root ::= "a"+? ("b" root){0} "c"{0,0}* | "(" root ")"', "(aa)", "ab"),
        ("root ::= [^] | [] [a] | [z-a] [b]", "\n", "ab"),
        (r"root ::= [^\uD800-\uDFFF] [b-\U7FFFFFFF]", "aé", "aa"),
        ('root ::= "a" !<|im_start|>* <|im_start|>', "a bird<|im_start|>", "a bird"),
    ],
)
def test_what_llama_cpp_takes(tokenizer, grammar, right, wrong):
    assert admits(tokenizer, right, grammar=grammar)
    assert not admits(tokenizer, wrong, grammar=grammar)
