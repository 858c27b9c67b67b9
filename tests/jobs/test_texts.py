import pytest

from dunnock.errors import InvalidRequest
from dunnock.jobs.lines import MAX_ROW_CHARACTERS
from dunnock.jobs.texts import open_text, read_texts

TEXTS = ["a, b", 'é "c"\nd', ""]
CSV = 'id,text\n1,"a, b"\n2,"é ""c""\nd"\n3,\n'


@pytest.fixture
def read(tmp_path):
    def read(data, kind, encoding=None, **options):
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        with open_text(tmp_path / "file", encoding) as file:
            return [
                row.line if row.error else row.text for row in read_texts(file, kind, **options)
            ]

    return read


@pytest.mark.parametrize(
    "data",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r").rstrip(),
        "Notes, 2024\n\n" + CSV.replace("id,text", " ID , Text ") + ",\n\n",
        'sep=;\nid;text\n1;a, b\n;\n2;"é ""c""\nd"\n3;\n',
        'text\tid\na, b\t1\n"é ""c""\nd"\t2\n\t3\n',
        CSV.replace("id,", '"row\nid",'),
        'id, text\n1, "a, b"\n2, "é ""c""\nd"\n3, \n',
        'sentence\na, b\n\n"é ""c""\nd"\n""\n',
    ],
)
def test_csv_as_people_save_it(read, data):
    assert read(data, "csv") == TEXTS


def test_options(read):
    assert read(CSV, "csv", column="ID") == ["1", "2", "3"]
    assert read("id:text\n1:a", "csv", separator=":") == ["a"]
    assert read(CSV.encode("utf-16"), "csv", encoding="utf-16") == TEXTS
    assert read('{"Body": "a", "text": "b"}', "jsonl", column="body") == ["a"]


def test_a_bad_row_costs_only_itself(read):
    data = b'id,text\n1,"open\n2,b\n3,c,d\n4\n5,\xff\n6,"f"\n7,"g\n8,h\n'
    assert read(data, "csv") == [2, "b", 4, 5, 6, "f", 8, "h"]
    assert read('id\ttext\n1\t"a" b\n', "csv") == ['"a" b']
    lines = ['"a"', "", "{", '{"text": 3}', '{"id": 1}', '{"text": "a", "TEXT": "b"}', "[" * 10**5]
    assert read("\n".join([*lines, '{"text": ""}']), "jsonl") == ["a", 3, 4, 5, 6, 7, ""]
    long = b"x" * (2 * MAX_ROW_CHARACTERS + 9)
    assert read(b"a\r\n\n\xff\n" + long + b"\nb\xe2\x80\xa8c", "text") == [
        "a",
        "",
        3,
        4,
        "b\u2028c",
    ]
    assert read(b"text\n" + long + b"\nb", "csv") == [2, "b"]


@pytest.mark.parametrize(
    ("data", "kind", "options", "why"),
    [
        ("id,words\n1,a\n", "csv", {}, r"\['id', 'words'\]. Name one with --column"),
        ("text,Text\na,b\n", "csv", {}, "twice"),
        (CSV.encode("utf-16"), "csv", {}, "--encoding"),
        ("a", "text", {"column": "a"}, "--column is for"),
        ("a", "csv", {"separator": "::"}, "one character"),
        ("a", "text", {"encoding": "runes"}, "no text encoding"),
        ("a", "xml", {}, "format must be"),
    ],
)
def test_refusals(read, data, kind, options, why):
    with pytest.raises(InvalidRequest, match=why):
        read(data, kind, **options)
