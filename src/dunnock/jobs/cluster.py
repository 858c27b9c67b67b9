"""Joining a Ray cluster, and sharing it out among engines."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from dunnock.checks import whole
from dunnock.errors import DunnockError, InferenceError, InvalidRequest
from dunnock.machine import default_threads


@dataclass(frozen=True)
class Placement:
    replicas: int
    cpus: int  # that each engine reserves
    gpus: int

    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """An engine's options. Call this on its node, where Ray counts hyperthreads as CPUs."""
        return {"threads": min(self.cpus, default_threads()), **given}


@contextmanager
def joined(address: str, replicas: int | None, options: Mapping[str, Any]) -> Iterator[Placement]:
    """Be a driver of the cluster at `address`, and turn Ray's errors into dunnock's."""
    if find_spec("ray") is None:
        raise InvalidRequest(
            "--ray needs Ray, which is not installed: "
            'run pip install ".[ray]" in a clone of dunnock'
        )
    import ray

    if not address or address == "local" or "://" in address:
        raise InvalidRequest(f"--ray takes a running cluster's HOST:PORT, or auto, not {address!r}")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InvalidRequest(f"cannot join a Ray cluster at {address}: {error}") from None
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield place(nodes, replicas, options)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), DunnockError):
            raise cause from None
        raise InferenceError(f"the job failed on Ray: {error}") from None
    finally:
        ray.shutdown()


def place(
    nodes: list[Mapping[str, float]], replicas: int | None, options: Mapping[str, Any]
) -> Placement:
    """By default, each node or GPU gets an engine. All engines get equal shares of the CPUs."""
    gpus = int(str(options.get("device")).startswith("cuda"))

    def room(cpus: int) -> list[int]:
        fits = [int(node.get("CPU", 0)) // cpus for node in nodes]
        cards = [int(node.get("GPU", 0)) for node in nodes]
        return [*map(min, fits, cards)] if gpus else fits

    threads = options.get("threads")
    least = 1 if threads is None else whole("threads", threads, 1, None, InvalidRequest)
    if replicas is None:
        replicas = max(1, sum(room(least) if gpus or threads else map(bool, room(1))))
    whole("replicas", replicas, 1, None, InvalidRequest)
    if (most := sum(room(least))) < replicas:
        raise InvalidRequest(
            f"the cluster has room for {most} engines, not {replicas}: each needs {least} of its "
            f"CPUs{' and a GPU' if gpus else ''}"
        )
    cpus = least
    while threads is None and sum(room(cpus + 1)) >= replicas:
        cpus += 1
    return Placement(replicas, cpus, gpus)


def portable(source: str) -> str:
    """A model's source for a worker, which has another working directory."""
    return os.path.abspath(source) if os.path.exists(source) else source  # noqa: PTH100, PTH110


def portable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if adapters := options.get("adapters"):
        options = {**options, "adapters": {name: portable(each) for name, each in adapters.items()}}
    draft = options.get("draft_model")
    return {**options, "draft_model": portable(draft)} if isinstance(draft, str) else {**options}
