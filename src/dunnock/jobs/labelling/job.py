"""Labels a table, resuming after the rows that its output already has."""

import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path

from dunnock.jobs.labelling.columns import AddedColumns, Answer
from dunnock.jobs.labelling.output import TableOutput
from dunnock.jobs.labelling.source import InputRow, Source
from dunnock.jobs.labelling.writers import writer_for
from dunnock.jobs.lines import Row
from dunnock.progress import track
from dunnock.sampling.params import SamplingParams

Answers = Callable[[Iterable[Row]], Generator[Answer, None, None]]


class TableJob:
    def __init__(self, source: Source, path: Path, params: SamplingParams) -> None:
        self._source = source
        self._added = AddedColumns(params, source.columns)
        self._writer = writer_for(path, source, self._added.names)
        self.total, self.done, self.failed = source.count, 0, 0
        self.first_failure: str | None = None
        for name, own in self._added.renamed:
            why = "there is a column %r already, so the new one is %r"
            logging.getLogger(__name__).warning(why, name, own)

    def resume(self, output: TableOutput, job: tuple[object, ...]) -> None:
        with closing(self._source.rows()) as rows:
            for row, answer in output.resume(job, self._writer.header(), rows, self._render):
                self._count(row, answer)

    def run(self, output: TableOutput, answer_all: Answers) -> None:
        """Write every row that is missing.

        The input is read once for the prompts and once for the output, so no row waits in memory
        however far ahead `answer_all` reads.
        """
        with closing(self._source.rows()) as ahead, closing(self._source.rows()) as behind:
            numbered = islice(enumerate(ahead), self.done, None)
            prompts = (Row(number, row.prompt, row.error) for number, row in numbered)
            with closing(answer_all(prompts)) as answers, output.appending() as append:
                pairs = zip(answers, islice(behind, self.done, None), strict=False)
                for answer, row in track(pairs, "Answering", self.total - self.done):
                    append(answer, self._render(row, answer))
                    self._count(row, answer)
        self._source.check_unchanged()

    def _render(self, row: InputRow, answer: Answer) -> bytes:
        return self._writer.row(row, self._added.values(answer))

    def _count(self, row: InputRow, answer: Answer) -> None:
        self.done += 1
        if answer.error is not None:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {row.line}: {answer.error}"
