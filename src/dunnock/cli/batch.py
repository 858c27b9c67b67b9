"""`dunnock batch`"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from dunnock.cli.console import notice
from dunnock.cli.options import LlmFlags, ModelSource, PoolerJson, RayFlags
from dunnock.cli.parameters import Argument, Option
from dunnock.cli.signals import stoppable
from dunnock.errors import InvalidRequest

if TYPE_CHECKING:
    from dunnock.jobs.ray_data import RayResponder
    from dunnock.jobs.responder import Responder


@stoppable()
def batch(
    model: ModelSource,
    file: Annotated[
        Path, Argument(metavar="IN", help="JSON Lines, each with a custom_id, url and body.")
    ],
    *,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="JSON Lines; resumed if it exists.")
    ],
    pooler_config: PoolerJson = None,
    cluster: RayFlags,
    flags: LlmFlags,
) -> None:
    """Answer a file of requests in OpenAI's batch format. The same command resumes."""
    from dunnock.jobs.batch import open_job
    from dunnock.jobs.batch_output import Output, model_key, open_output

    if output.exists() and output.samefile(file):
        raise InvalidRequest(f"{output} is the input too")
    options = {**flags.given(), "pooler_config": pooler_config}
    with (
        open_job(file) as job,
        open_output(output) as stream,
        _responder(model, options, cluster) as responder,
    ):
        results = Output(stream, output, model_key(responder.identity, pooler_config))
        job.resume(results)
        if job.done:
            notice(f"{output} already has {job.done} of {job.total} results")
        try:
            job.run(results, responder.replies)
        except BaseException:
            notice(f"stopped at {job.done} of {job.total} results; the same command resumes")
            raise
    notice(f"{job.total - job.failed} of {job.total} requests succeeded, and {job.failed} failed")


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
