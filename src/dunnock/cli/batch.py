"""`dunnock batch`"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from dunnock.cli.asking import ConstraintFlags, TurnFlags
from dunnock.cli.console import notice
from dunnock.cli.options import (
    Flags,
    LlmFlags,
    ModelSource,
    PoolerJson,
    RayFlags,
    SamplingFlags,
    flag,
)
from dunnock.cli.parameters import Argument, Option
from dunnock.cli.signals import stoppable
from dunnock.errors import InvalidRequest

if TYPE_CHECKING:
    from dunnock.jobs.batch import BatchJob
    from dunnock.jobs.labelling.job import TableJob
    from dunnock.jobs.labelling.labeller import Labeller, Question
    from dunnock.jobs.ray_data import RayLabeller, RayResponder
    from dunnock.jobs.responder import Responder

_FAILURE_LENGTH = 300  # characters, since an answer that was cut off is part of its error


@dataclass(frozen=True)
class PromptFlags(Flags):
    prompt: str | None = flag("Label a table: ask this of each row, with {Column} for its cell.")
    system: str | None = flag("A system message to start each row's conversation with.")
    think: bool | None = flag("Switch a model's reasoning on or off.", "--think/--no-think")
    reasoning_effort: str | None = flag("How long gpt-oss reasons: low, medium or high.")


@dataclass(frozen=True)
class TableFlags(Flags):
    format: str | None = flag("The table's: csv, tsv or jsonl. By default, as IN ends.")
    separator: str | None = flag("For CSV. By default, the header's comma, semicolon, tab or bar.")
    encoding: str | None = flag("The table's encoding; UTF-8 by default.")


@stoppable()
def batch(
    model: ModelSource,
    file: Annotated[
        Path,
        Argument(
            metavar="IN",
            help="With --prompt, a table in CSV, TSV or JSON Lines. "
            "Without it, JSON Lines that each have a custom_id, url and body.",
        ),
    ],
    *,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="JSON Lines or, for a table, also .csv or .tsv. It is resumed if it exists.",
        ),
    ],
    asked: PromptFlags,
    constraint: ConstraintFlags,
    table: TableFlags,
    sampling: SamplingFlags,
    pooler_config: PoolerJson = None,
    cluster: RayFlags,
    flags: LlmFlags,
) -> None:
    """Label a table, or answer a file of requests in OpenAI's batch format.

    The same command resumes. A table's rows each get the likeliest answer, unless you give
    --temperature, --top-k, --top-p or --min-p.
    """
    if output.exists() and file.exists() and output.samefile(file):
        raise InvalidRequest(f"{output} is the input too")
    if asked.prompt is None:
        groups = (asked, constraint, table, sampling)
        if name := next((name for group in groups for name in group.given()), None):
            name = "no-think" if name == "think" and not asked.think else name.replace("_", "-")
            raise InvalidRequest(
                f"--{name} is for labelling a table, which needs --prompt; "
                "in a file of requests, each body has its own settings"
            )
        _answer_requests(model, file, output, pooler_config, cluster, flags)
        return
    if pooler_config is not None:
        raise InvalidRequest("--pooler-config is for a file of requests, and not for --prompt")

    from dunnock.jobs.labelling.job import TableJob
    from dunnock.jobs.labelling.labeller import Question
    from dunnock.jobs.labelling.output import open_table
    from dunnock.jobs.labelling.prompts import PromptTemplate
    from dunnock.jobs.labelling.source import Source
    from dunnock.jobs.labelling.writers import check_suffix

    check_suffix(output)
    prompt, constraints = PromptTemplate(asked.prompt), constraint.settings()
    turn = TurnFlags(None, None, asked.think, asked.reasoning_effort).settings()
    question = Question(sampling.params(**constraints), asked.system, turn)
    with open_table(output) as results:
        source = Source(
            file, prompt, kind=table.format, separator=table.separator, encoding=table.encoding
        )
        settings = sorted((asked.given() | sampling.given() | constraints).items())
        key = ([source.digest, sorted(table.given().items())], settings)
        results.check(*key)
        with _labeller(model, question, flags.given(), cluster) as labeller:
            job = TableJob(source, output, question.params)
            job.resume(results, (*key, labeller.identity))
            with _reporting(job, output, "rows"):
                job.run(results, labeller.answers)
    _summarize(job, "rows")


def _answer_requests(
    model: str,
    file: Path,
    output: Path,
    pooler_config: str | None,
    cluster: RayFlags,
    flags: LlmFlags,
) -> None:
    from dunnock.jobs.batch import open_job
    from dunnock.jobs.batch_output import Output, model_key, open_output

    options = {**flags.given(), "pooler_config": pooler_config}
    with (
        open_job(file) as job,
        open_output(output) as stream,
        _responder(model, options, cluster) as responder,
    ):
        results = Output(stream, output, model_key(responder.identity, pooler_config))
        job.resume(results)
        with _reporting(job, output, "results"):
            job.run(results, responder.replies)
    _summarize(job, "requests")


@contextmanager
def _reporting(job: "BatchJob | TableJob", output: Path, unit: str) -> Iterator[None]:
    if job.done:
        notice(f"{output} already has {job.done} of {job.total} {unit}")
    try:
        yield
    except BaseException:
        notice(f"stopped at {job.done} of {job.total} {unit}; the same command resumes")
        raise


def _summarize(job: "BatchJob | TableJob", unit: str) -> None:
    if job.first_failure is not None:
        why = "".join(each if each.isprintable() else " " for each in job.first_failure)
        notice(f"the first failure: {why:.{_FAILURE_LENGTH}}{'...' * (len(why) > _FAILURE_LENGTH)}")
    notice(f"{job.total - job.failed} of {job.total} {unit} succeeded, and {job.failed} failed")


@contextmanager
def _responder(
    model: str, options: dict[str, Any], cluster: RayFlags
) -> "Iterator[Responder | RayResponder]":
    if cluster.ray is None:
        from dunnock.jobs.responder import Responder

        with closing(Responder(model, model, options)) as responder:
            yield responder
    else:
        from dunnock.jobs.cluster import joined

        with joined(cluster.ray, cluster.replicas, options) as placement:
            from dunnock.jobs.ray_data import RayResponder

            yield RayResponder(placement, model, options)


@contextmanager
def _labeller(
    model: str, question: "Question", options: dict[str, Any], cluster: RayFlags
) -> "Iterator[Labeller | RayLabeller]":
    if cluster.ray is None:
        from dunnock.jobs.labelling.labeller import Labeller

        with closing(Labeller(model, question, options)) as labeller:
            yield labeller
    else:
        from dunnock.jobs.cluster import joined

        with joined(cluster.ray, cluster.replicas, options) as placement:
            from dunnock.jobs.ray_data import RayLabeller

            yield RayLabeller(placement, model, question, options)
