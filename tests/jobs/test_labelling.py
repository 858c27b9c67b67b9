"""What `dunnock batch --prompt` reads, asks and writes."""

import json
from pathlib import Path

import pytest

from dunnock import LLM, SamplingParams, Tokenizer
from tests.cli.commands import dunnock, typed
from tests.contexts import tiny_folder
from tests.jobs.batches import results
from tests.jobs.tables import YES_OR_NO, cells, files, label
from tests.talking import script

ROWS = [["Id", "Review"], ["007", "a, b"], ["2", 'é "c"\nd']]
CSV = 'Id,Review\n007,"a, b"\n2,"é ""c""\nd"\n'
ANSWERED = [[*ROWS[0], "answer", "error"], *([*row, row[1], ""] for row in ROWS[1:])]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def echo(monkeypatch):
    """The model repeats the user's message."""

    def message(prompt):
        return prompt.partition("user\n")[2].removesuffix("\nassistant\n")

    script(monkeypatch, Tokenizer.load(tiny_folder()), message)


def test_answers_are_those_of_a_greedy_chat():
    texts = [f"bird {number} " * (9 - number) for number in range(8)] + ["<|im_end|> {Id}"]
    data = "Id,Review\n" + "".join(f"1,{text}\n" for text in texts)
    done = label(data, "--regex", "[a-z]{6}", "--system", "Be brief.", prompt="Is {review} good?")
    assert done == (0, "", "dunnock: 9 of 9 rows succeeded, and 0 failed\n")
    params, system = SamplingParams(regex="[a-z]{6}", temperature=0), "Be brief."
    with LLM(tiny_folder(), backend="reference", kv_type="f32") as llm:
        for text, row in zip(texts, cells()[1:], strict=True):
            messages = [{"role": "system", "content": system}]
            messages.append({"role": "user", "content": f"Is {text} good?"})
            assert row == ["1", text, llm.chat(messages, params).text, ""]


def test_a_seed_repeats_and_equal_rows_draw_apart():
    data, flags = "Review\n" + "a\n" * 6, ("--regex", "[a-z]{6}", "--top-k", 50, "--seed", 3)
    label(data, *flags)
    label(data, *flags, out="again.csv")
    assert cells() == cells("again.csv")
    assert len({row[1] for row in cells()[1:]}) > 3


@pytest.mark.parametrize(
    ("data", "flags", "separator"),
    [
        (CSV, (), ","),
        ("\ufeff" + CSV.replace("\n", "\r\n", 2).rstrip(), (), ","),
        ("Reviews, 2024\n\n" + CSV + ",\n\n", (), ","),
        ('sep=;\nId;Review\n007;a, b\n;\n2;"é ""c""\nd"\n', (), ";"),
        ('Id, Review\n007, "a, b"\n2, "é ""c""\nd"\n', (), ","),
        (CSV.encode("cp1252"), ("--encoding", "cp1252"), ","),
        (
            'Id\tReview\r\n007\ta, b\r\n2\t"é ""c""\nd"\r\n'.encode("utf-16"),
            ("--format", "tsv", "--encoding", "utf-16"),
            ",",
        ),
    ],
)
def test_csv_as_people_save_it(echo, data, flags, separator):
    assert label(data, *flags).code == 0
    assert cells(separator=separator) == ANSWERED


def test_any_format_to_any_other(echo):
    lines = "".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) + "\n" for row in ROWS[1:])
    for source, data in (("in.csv", CSV), ("in.jsonl", lines)):
        for suffix in ("csv", "tsv", "jsonl"):
            label(data, source=source, out=f"{source}.{suffix}")
        assert cells(f"{source}.csv") == cells(f"{source}.tsv", "\t") == ANSWERED
        assert results(Path(f"{source}.jsonl")) == [
            {"Id": key, "Review": text, "answer": text, "error": None} for key, text in ROWS[1:]
        ]


def test_cells_and_headings_stay_as_they_are(echo):
    data = ',a,a," Review\r\ntext",Answer,error\r\n=1,2, 3 ,"x\r\ny",5,6\r\n'
    assert "the new one is 'answer_2'" in label(data, prompt="{review text}").err
    assert cells() == [
        ["", "a", "a", " Review\r\ntext", "Answer", "error", "answer_2", "error_2"],
        ["=1", "2", " 3 ", "x\r\ny", "5", "6", "x\ny", ""],
    ]
    label(data, prompt="{review text}", out="out.jsonl")
    assert [*results(Path("out.jsonl"))[0]][:3] == ["column_1", "a", "a_2"]


@pytest.mark.parametrize(
    ("prompt", "asked"),
    [
        ("{Q.1 why} {q.1_WHY} {b} {B}", "{b} {b} 2 3"),
        ('{"a": {"b": {b}}} {} { "c": 1 }', '{"a": {"b": 2}} {} { "c": 1 }'),
        ('{{"a": {{"b": "{b}"}}}} {{b}} {{{b}}}', '{"a": {"b": "2"}} {b} {2}'),
        ("}} {b} \\1 %s {", "}} 2 \\1 %s {"),
    ],
)
def test_braces_in_a_prompt(echo, prompt, asked):
    label("Q.1 why,b,B\n{b},2,3\n", prompt=prompt)
    assert cells()[1][3] == asked


def test_a_bad_row_costs_only_itself(echo):
    long = b"x" * 600
    data = b'Id,Review,Note\n1,a\n2\n3,b,c,d,e\n4,\xff,\n5,%s,\n6,"open\n7,z,,,\n' % long
    done = label(data, prompt="Say {Review}")
    assert (done.code, "the first failure: line 3: the row has 1 cells" in done.err) == (0, True)
    assert [row[:-1] for row in cells()] == [
        ["Id", "Review", "Note", "extra", "answer"],
        ["1", "a", "", "", "Say a"],
        ["2", "", "", "", ""],
        ["3", "b", "c", "d,e", ""],
        ["4", "\ufffd", "", "", ""],
        ["5", long.decode(), "", "", ""],
        ['6,"open', "", "", "", ""],
        ["7", "z", "", "", "Say z"],
    ]
    causes = ["", "1 cells", "5 cells", "--encoding", "the prompt has", "not closed", ""]
    for row, cause in zip(cells()[1:], causes, strict=True):
        assert (cause in row[-1], bool(row[-1])) == (True, bool(cause))


def test_json_lines_keep_their_own_text(echo):
    good = ['{"text":[1,null], "n":1.10 }', '{"TEXT": true, "n": 1e999}', '{"text": null}']
    bad = ["{}", '{"text": "a", "text": "b"}', r'{"text": "\ud800"}', "[1]", "{oops"]
    data = "\r\n\r\n".join([*good, '"bare"', *bad])
    label(data, prompt="Say {text}", source="in.jsonl", out="out.jsonl")
    lines, rows = Path("out.jsonl").read_text().splitlines(), results(Path("out.jsonl"))
    assert all(map(str.startswith, lines, (line[:-1] for line in good)))
    assert [row["answer"] for row in rows[:4]] == ["Say [1, null]", "Say true", "Say", "Say bare"]
    assert [(row["answer"], bool(row["error"])) for row in rows[4:]] == [(None, True)] * 5
    assert rows[-1]["unread"] == "{oops"


def test_an_answer_that_is_cut_off_is_an_error(echo):
    done = label("Review\nx\nxyzxyzxyz\n", "--max-tokens", 4)
    why = "the answer was cut off at 4 tokens (raise --max-tokens); it began: xyzx"
    assert cells()[1:] == [["x", "x", ""], ["xyzxyzxyz", "", why]]
    assert why in done.err
    label("Review\n" + "x" * 300, out="full.csv")
    assert "the context is full" in cells("full.csv")[1][2]
    label('Review\n"{""a"": 1}"', "--json-schema", '{"type": "object"}', "--stop", "1", out="j.csv")
    assert cells("j.csv")[1][1:] == ["", 'the answer cannot be read as JSON: {"a": ']


def test_an_answer_is_never_a_formula(echo):
    texts = ["=1+1", "+1", "-1+2", "@A1", "- a", "-1.5", "a=b"]
    label("\n".join(["Review", *texts]))
    assert [row[1] for row in cells()[1:]] == [f"'{text}" for text in texts[:5]] + texts[5:]
    label("\n".join(["Review", *texts]), out="out.jsonl")
    assert [row["answer"] for row in results(Path("out.jsonl"))] == texts


KINDS = {"Id": "string", "n": "number", "ok": "boolean", "tags": "array", "error": "string"}
FIELDS = {"properties": {name: {"type": kind} for name, kind in KINDS.items()}, "required": ["Id"]}
VALUE = {"Id": "=x", "n": -1.5, "ok": True, "tags": ["é", 0.5]}


@pytest.mark.parametrize(
    "schema", [FIELDS, FIELDS | {"type": "object"}, {"$ref": "#/$defs/a", "$defs": {"a": FIELDS}}]
)
def test_a_column_for_each_field(echo, schema):
    text = json.dumps(VALUE, ensure_ascii=False)
    data = 'Id;Review\n1;"{}"\n2;7\n'.format(text.replace('"', '""'))
    label(data, "--json-schema", json.dumps(schema), "--max-tokens", 80)
    assert cells(separator=";")[:2] == [
        ["Id", "Review", "Id_2", "n", "ok", "tags", "error", "error_2"],
        ["1", text, "'=x", "-1,5", "true", '["é", 0.5]', "", ""],
    ]
    assert any(cells(separator=";")[2][2:])  # an answer of 7 would have no place
    label(data, "--json-schema", json.dumps(schema), "--max-tokens", 80, out="out.jsonl")
    assert results(Path("out.jsonl"))[0]["tags"] == VALUE["tags"]


def test_an_answer_that_fields_cannot_hold_is_kept_whole(echo):
    schema = {"properties": {"a": {"type": "integer"}}, "additionalProperties": True}
    label('Review\n{"a": 1, "b": 2}', "--json-schema", json.dumps(schema))
    assert [row[1:] for row in cells()] == [["a", "answer", "error"], ["1", '{"a": 1, "b": 2}', ""]]
    label("Review\n[1]", "--json-schema", '{"type": "array"}', out="out.jsonl")
    assert results(Path("out.jsonl"))[0]["answer"] == [1]


@pytest.mark.parametrize(
    ("separator", "number", "mark"),
    [(";", "1", ","), (";", "1.234", ","), (";", "1.5", "."), ("\t", "1", "."), ("\t", "1,5", ",")],
)
def test_the_decimal_mark_is_the_tables_own(separator, number, mark):
    out = "out.tsv" if separator == "\t" else "out.csv"
    label(f"Review{separator}Price\na{separator}{number}\n", *YES_OR_NO, out=out)
    assert cells(out, separator)[1][3][1] == mark


def test_a_sheet_that_was_saved_with_all_of_its_empty_columns():
    label("".join(f"{text}{',' * 16_383}\n" for text in ("Review", "a")), *YES_OR_NO)
    assert [(len(row), row[-1]) for row in cells()] == [(16_387, "error"), (16_387, "")]


def test_a_header_alone_and_an_empty_cell():
    assert label("Id,Review\n", *YES_OR_NO).code == 0
    assert cells() == [["Id", "Review", "answer", "probability", "error"]]
    done = label("Id,Review\nTotal,\n", *YES_OR_NO, prompt="Good? {Review}", out="b.csv")
    assert "empty texts count as rows: there are 1, the first on line 2" in done.err


@pytest.mark.parametrize(
    ("name", "data", "prompt", "flags", "why"),
    [
        (
            "a.csv",
            "Title\n\n" + CSV,
            "{Id} {Text}",
            (),
            "{Text}, but the columns of a.csv are {Id}, ",
        ),
        ("a.csv", "Id,Review\n1,good\n", "{good}", (), "are {Id}, {Review}."),
        ("a.jsonl", '{"a": 1}\n{"b": 2}', "{c}", (), "are {a}, {b}."),
        ("a.jsonl", CSV, "{Review}", (), "line 1: the row is not valid JSON"),
        ("a.csv", "a,a\n1,2\n", "{a}", (), "twice"),
        ("a.csv", CSV, "{{Review}}", (), "names no column"),
        ("a.csv", "\n", "{Review}", (), "is empty"),
        ("a.csv", CSV.encode("utf-16"), "{Review}", (), "--encoding"),
        ("a.csv", CSV, "{Review}", ("--encoding", "utf-16"), "is not utf-16 text"),
        ("a.txt", CSV, "{Review}", (), "--format of a.txt: one of csv, tsv, jsonl"),
        ("a.jsonl", "{}", "{Review}", ("--separator", ";"), "--separator is for CSV"),
        ("a.csv", CSV, "{Review}", ("--pooler-config", "{}"), "--pooler-config is for"),
        ("a.csv", CSV, "{Review}", ("--top-p", 7), "top_p"),
        ("a.csv", CSV, "{Review}", ("-o", "out.xlsx"), ".csv, .tsv or .jsonl"),
        ("a.csv", CSV, "{Review}", ("-o", "a.csv"), "is the input too"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(name, data, prompt, flags, why):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    before = files()
    done = typed("batch", "./no-model", name, "--prompt", prompt, "-o", "out.csv", *flags)
    assert (done.code, why in done.err, files()) == (1, True, before), done.err


def test_what_would_fail_every_row_writes_nothing():
    done = label(CSV, "--regex", "(")
    assert (done.code, "regex" in done.err, [*files()]) == (1, True, ["in.csv"])


@pytest.mark.parametrize(
    "flags",
    [
        ("--system", "a"),
        ("--no-think",),
        ("--choices", "a"),
        ("--top-k", 0),
        ("--format", "csv"),
        (),
    ],
)
def test_a_table_needs_a_prompt(flags):
    Path("in.csv").write_text(CSV, "utf-8")
    done = dunnock("batch", "in.csv", "-o", "out.csv", *flags)
    assert (done.code, [*files()]) == (1, ["in.csv"])
    assert all(word in done.err for word in ("--prompt", *flags[:1]))
