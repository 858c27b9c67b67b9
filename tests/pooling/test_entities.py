"""`entities`, and the offsets of tokens that it rests on."""

import asyncio
import json

import pytest
import tokenizers

from dunnock import LLM, AsyncLLM, Tokenizer
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.text.tokenizer.offsets import matched_spans
from tests.models.made import SIZES, made
from tests.pooling.folders import classifier, embedder, framed, opened, write

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "DATE", "S-ORG"]
TEXTS = [
    "Angela Merkel met Emmanuel Macron in Strasbourg, at the European Parliament.",
    "  Zoë Müller\tate crêpes in São Paulo, s'il vous plaît\r\n",
    "篱雀 🐦 flew from 東京 to Zürich, and a☃b to İstanbul with Иван Петров",
    "Rene\u0301e Zola\u00a0wrote   in Paris\n\n of the ﬁrst Ｂerlin Straße",
    "서울에서 Kim Min-su met नरेंद्र मोदी",
    "A literal [SEP], [UNK], <unk> and </s> in London",
    "x",
]
PUBLISHED = "dslim/bert-base-NER"
has_offsets = pytest.mark.skipif(
    hasattr(tokenizers.Tokenizer, "compile"), reason="the oracle needs tokenizers before 1.0"
)


@pytest.fixture(params=["the library's offsets", "matched offsets"])
def either_offsets(request, monkeypatch):
    """The second kind serves where the library is of version 1.0 or later."""
    if request.param == "matched offsets":
        monkeypatch.setattr("dunnock.text.tokenizer.encoder.Encoder.offsets", lambda *_: None)


def relabelled(folder, labels, bias):
    """A token classifier that gives every token the label with the largest bias."""
    from safetensors.numpy import load_file, save_file

    path = classifier(folder, labels, "Token") / "model.safetensors"
    tensors = load_file(path)
    tensors["classifier.weight"] *= 0
    tensors["classifier.bias"][:] = bias
    save_file(tensors, path, metadata={"format": "pt"})
    return folder


def test_a_run_of_one_label_is_one_entity_in_characters(tmp_path, either_offsets):
    with opened(relabelled(tmp_path, ["O", "I-PER"], [0, 1])) as llm:
        [[entity], nothing] = llm.entities(["Zoë 🐦", ""])
    assert (entity.label, entity.start, entity.end, entity.text) == ("PER", 0, 5, "Zoë 🐦")
    assert entity.score == pytest.approx(0.7310586) and nothing == []


def test_each_beginning_starts_an_entity_and_outside_is_none(tmp_path, either_offsets):
    with opened(relabelled(tmp_path / "b", ["O", "B-PER"], [0, 1])) as llm:
        [found] = llm.entities("ZéQ")
    assert [(each.start, each.end) for each in found] == [(0, 1), (1, 2), (1, 2), (2, 3)]
    with opened(relabelled(tmp_path / "o", ["O", "B-PER"], [1, 0])) as llm:
        assert llm.entities("Zoë") == [[]]


def test_a_long_text_is_cut_only_on_request(tmp_path):
    with opened(relabelled(tmp_path, ["O", "I-PER"], [0, 1])) as llm:
        with pytest.raises(ContextLengthExceeded, match=r"text 1: .*truncate_prompt_tokens"):
            llm.entities(["Q", "Q" * 600])
        [[entity]] = llm.entities("Q" * 600, truncate_prompt_tokens=12)
    assert entity.text == "Q" * 10


def test_the_twin_gives_the_same(tmp_path):
    folder = classifier(tmp_path, LABELS, "Token")

    async def found():
        async with AsyncLLM(folder, backend="reference", precision="f32") as llm:
            return await llm.entities(TEXTS[0])

    with opened(folder) as llm:
        assert asyncio.run(found()) == llm.entities(TEXTS[0]) != [[]]


def test_what_has_no_entities_is_refused_with_a_way_out(tmp_path):
    for folder in (embedder(tmp_path / "a"), classifier(tmp_path / "b", "abc")):
        with opened(folder) as llm, pytest.raises(InvalidRequest, match=f"such as {PUBLISHED}"):
            llm.entities("x")
    folder = classifier(tmp_path / "c", LABELS, "Token")
    with opened(folder) as llm, pytest.raises(InvalidRequest, match=r"text 1: .* in strings"):
        llm.entities(["x", [5, 6]])
    with opened(folder, step_tag_id=5) as llm, pytest.raises(InvalidRequest, match="to ALL"):
        llm.entities("x")


def assert_equal_to_the_pipeline(source, texts):
    from transformers import pipeline

    theirs = pipeline("token-classification", str(source), aggregation_strategy="simple")(texts)
    with LLM(source, precision="f32") as llm:
        ours = llm.entities(texts)
    assert sum(map(len, theirs)) > len(texts)
    for text, own, expected in zip(texts, ours, theirs, strict=True):
        places = [(each["entity_group"], each["start"], each["end"]) for each in expected]
        assert [(each.label, each.start, each.end) for each in own] == places
        assert [each.text for each in own] == [text[start:end] for _, start, end in places]
        scores = [each["score"] for each in expected]
        assert [each.score for each in own] == pytest.approx(scores, abs=1e-4)


@pytest.mark.heavy
def test_the_published_model_against_the_pipeline(either_offsets):
    assert_equal_to_the_pipeline(PUBLISHED, TEXTS)


def with_unigram(folder):
    """A SentencePiece tokenizer that lacks most scripts, and whose tokens keep their spaces."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    words = ["▁", "▁in", "▁to", "▁the", "▁M", "an", "er", *map(chr, range(33, 127)), *"éüë"]
    pieces = [each["content"] for each in spec["added_tokens"]] + ["<unk>", *words]
    model = {"type": "Unigram", "unk_id": 3, "vocab": [[each, -1.0] for each in pieces]}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    merging = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 3, "content": "<unk>"})
    spec |= {"model": model, "pre_tokenizer": metaspace, "decoder": metaspace}
    spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "NFKC"}, merging]}
    write(folder, "tokenizer.json", spec)
    return framed(folder)


TOKENIZERS = {
    "bytes": lambda folder: folder,
    "trimmed": lambda f: framed(f, "RobertaProcessing", trim_offsets=True, add_prefix_space=False),
    "unigram": with_unigram,
}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "kind"), [("Roberta", "trimmed"), ("XLMRoberta", "unigram"), ("GPT2", "bytes")]
)
def test_random_models_against_the_pipeline(tmp_path, family, kind, either_offsets):
    made(tmp_path, f"{family}ForTokenClassification", **SIZES, id2label=dict(enumerate(LABELS)))
    assert_equal_to_the_pipeline(TOKENIZERS[kind](tmp_path), TEXTS)


def assert_offsets_match(source, library):
    tokenizer = Tokenizer.load(source)
    for text in TEXTS:
        expected = library.encode(text, add_special_tokens=False)
        assert matched_spans(tokenizer, text, expected.ids) == expected.offsets, text


@has_offsets
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_matched_offsets_are_the_librarys(tmp_path, kind):
    folder = TOKENIZERS[kind](classifier(tmp_path, LABELS, "Token"))
    assert_offsets_match(folder, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))


@has_offsets
@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/roberta-base",
    ],
)
def test_matched_offsets_are_the_librarys_for_published_tokenizers(name):
    library = tokenizers.Tokenizer.from_pretrained(name)
    library.no_padding()
    assert_offsets_match(name, library)
