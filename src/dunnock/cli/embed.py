"""`dunnock embed`"""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from dunnock.cli.console import notice
from dunnock.cli.options import (
    EngineFlags,
    Flags,
    ModelSource,
    PoolerJson,
    RayFlags,
    flag,
)
from dunnock.cli.parameters import Argument, Option
from dunnock.cli.signals import stoppable
from dunnock.errors import InvalidRequest

if TYPE_CHECKING:
    from dunnock.jobs.embedding import Embedder
    from dunnock.jobs.ray_data import RayEmbedder


@dataclass(frozen=True)
class VectorFlags(Flags):
    truncate_prompt_tokens: int | None = flag(
        "Cut longer texts to this many tokens; -1 is the model's limit."
    )
    prompt_name: str | None = flag("One of the model's prompts, to put before each text.")
    prompt: str | None = flag("Or a prompt of your own.")
    dimensions: int | None = flag("Keep a vector's first values.")
    use_activation: bool | None = flag(
        "By default, as the model's files say.", "--normalize/--no-normalize"
    )


@stoppable()
def embed(
    model: ModelSource,
    file: Annotated[
        Path,
        Argument(metavar="FILE", help="Lines of text, CSV or JSON Lines; - is standard input."),
    ],
    *,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="A .npy or .jsonl file.")],
    kind: Annotated[
        str | None, Option("--format", help="text, csv, tsv or jsonl. By default, as FILE ends.")
    ] = None,
    column: Annotated[
        str | None, Option(help="The column or key that holds the text; `text` by default.")
    ] = None,
    separator: Annotated[
        str | None, Option(help="For CSV. By default, the header's comma, semicolon, tab or bar.")
    ] = None,
    encoding: Annotated[str | None, Option(help="FILE's encoding; UTF-8 by default.")] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut over-long texts, which are otherwise bad rows.")
    ] = False,
    pooler_config: PoolerJson = None,
    vectors: VectorFlags,
    cluster: RayFlags,
    flags: EngineFlags,
) -> None:
    """Write a vector for each row of a file. A bad row keeps its place. It can be resumed."""
    from dunnock.jobs import texts
    from dunnock.jobs.vectors import VectorDraft, check_output
    from dunnock.progress import track
    from dunnock.writing import replacing

    is_piped = str(file) == "-"
    check_output(output)
    if not is_piped and output.exists() and output.samefile(file):
        raise InvalidRequest(f"{output} is the input too, and would be lost")
    bad = 0
    with (
        texts.open_text(0 if is_piped else file, encoding) as source,
        replacing(output, keep_draft=True) as partial,
    ):
        try:
            rows = texts.read_texts(
                source, kind or texts.format_of(file), column=column, separator=separator
            )
            options = {**flags.given(), "pooler_config": pooler_config}
            options |= {"truncate": truncate, "embed_options": vectors.given()}
            with _embedder(model, options, cluster) as embedder:
                draft = VectorDraft(partial, output.suffix, embedder.dimensions, embedder.identity)
                with closing(draft.fill(rows, embedder.embed_rows)) as outcomes:
                    for line, why in track(outcomes, "Embedding", _lines_in(file)):
                        if why is not None:
                            bad += 1
                            notice(f"line {line}: {why}")
        except UnicodeError as error:  # an encoding such as UTF-16 cannot go on past bad bytes
            raise InvalidRequest(f"{file} is not {source.encoding} text: {error}") from None
    draft.forget()
    if bad:
        raise InvalidRequest(
            f"{bad} of {draft.count} rows have no vector; "
            f"they keep their places in {output}, beside the others"
        )


@contextmanager
def _embedder(
    model: str, options: dict[str, Any], cluster: RayFlags
) -> "Iterator[Embedder | RayEmbedder]":
    if cluster.ray is None:
        from dunnock.jobs.embedding import Embedder

        with closing(Embedder(model, **options)) as embedder:
            yield embedder
    else:
        from dunnock.jobs.cluster import joined

        with joined(cluster.ray, cluster.replicas, options) as placement:
            from dunnock.jobs.ray_data import RayEmbedder

            yield RayEmbedder(placement, model, options)


def _lines_in(file: Path) -> int | None:
    """For the progress bar, if there will be one."""
    if not (sys.stderr and sys.stderr.isatty() and file.is_file()):
        return None
    with file.open("rb") as stream:
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(1 << 20), b"")) or None
