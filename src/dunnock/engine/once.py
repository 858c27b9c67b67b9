"""One answer on a bare context, for `Context.inference`."""

from collections.abc import Sequence

from dunnock.core.context import Context
from dunnock.engine.scheduler import Scheduler
from dunnock.errors import InferenceError
from dunnock.sampling.params import SamplingParams


def generate_once(context: Context, prompt: str | Sequence[int], params: SamplingParams) -> str:
    scheduler = Scheduler(context)
    request = scheduler.submit(prompt, params)  # a refused prompt leaves the context as it was
    with context.lock:
        context.clear()
        try:
            scheduler.run_to_completion()
        finally:
            context.clear()
    if request.error is not None:
        raise InferenceError(request.error)
    return request.text
