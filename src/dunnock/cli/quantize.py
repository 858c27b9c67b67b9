"""`dunnock quantize`"""

import sys
from pathlib import Path
from typing import Annotated

from dunnock.cli.options import ModelSource
from dunnock.cli.parameters import Argument, Option
from dunnock.cli.signals import stoppable

_TYPES = (
    "F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Q2_0, Q1_0 or MXFP4_MOE, in any letter case."
)


@stoppable()
def quantize(
    model: ModelSource,
    out: Annotated[Path, Argument(metavar="OUT", help="The GGUF file to write.")],
    kind: Annotated[str, Option("--type", metavar="TYPE", help=_TYPES)] = "Q8_0",
) -> None:
    """Write a model as a GGUF file that llama.cpp also loads, and its vision tower as another."""
    from rich.filesize import decimal

    from dunnock.export.quantize import write_gguf

    for path in write_gguf(model, out, kind):
        print(f"Wrote {path} ({decimal(path.stat().st_size)})", file=sys.stderr)
