from contextlib import closing
from itertools import count, islice

from dunnock.jobs.embedding import Embedder
from dunnock.jobs.lines import Row
from tests.pooling.folders import embedder


def test_an_endless_input_is_read_only_a_little_ahead(tmp_path):
    numbers = count(1)
    with closing(Embedder(embedder(tmp_path), backend="reference")) as model:
        rows = model.embed_rows(Row(line, "x") for line in numbers)
        assert [row.line for row in islice(rows, 300)] == list(range(1, 301))
        rows.close()
    assert next(numbers) < 3000
