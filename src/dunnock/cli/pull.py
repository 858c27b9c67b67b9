"""`dunnock pull`"""

from dunnock.cli.options import ModelSource


def pull(model: ModelSource) -> None:
    """Download a model or its newest commit, and print where it is."""
    from dunnock.formats.checkpoint import locate, open_checkpoint

    path = locate(model, refresh=True)
    open_checkpoint(path)  # so that a damaged download shows now
    print(path)
