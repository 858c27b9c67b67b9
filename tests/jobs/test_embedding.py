from itertools import count, islice

import numpy as np
import pytest

from dunnock.jobs.embedding import Embedded, embed_rows, embed_task
from dunnock.jobs.lines import Row
from dunnock.jobs.vectors import write_vectors
from tests.pooling.folders import embedder, opened


def test_an_endless_input_is_read_only_a_little_ahead(tmp_path):
    numbers = count(1)
    with opened(embedder(tmp_path)) as llm:
        rows = embed_rows(llm, embed_task(llm, False, {}), (Row(line, "x") for line in numbers))
        assert [row.line for row in islice(rows, 300)] == list(range(1, 301))
        rows.close()
    assert next(numbers) < 3000


def test_an_interrupted_file_keeps_its_rows_and_spares_the_old_one(tmp_path):
    def rows():
        yield from [Embedded(1, np.ones(3, np.float32))] * 12
        raise KeyboardInterrupt

    (path := tmp_path / "out.npy").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_vectors(path, rows(), 3)
    assert path.read_text() == "old"
    assert np.load(tmp_path / "out.npy.partial").tolist() == [[1, 1, 1]] * 12
