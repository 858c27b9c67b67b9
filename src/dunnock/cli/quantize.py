"""`dunnock quantize`"""

import sys
from pathlib import Path
from typing import Annotated

from dunnock.cli.options import ModelSource
from dunnock.cli.parameters import Argument, Option
from dunnock.cli.signals import stoppable

_TYPES = (
    "Q6_K, Q5_K_M, Q5_K_S, Q4_K_M, Q4_K_S, IQ4_NL, IQ4_XS, Q3_K_L, Q3_K_M, Q3_K_S, Q2_K, Q2_K_S, "
    "F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Q2_0, Q1_0 or MXFP4_MOE, in any letter case."
)
_CALIBRATION = "Run the model on this text, and round each matrix for the inputs that it gets."
_TOKENS = "The most tokens to calibrate on, from evenly spaced places. By default, 8192."
_IMATRIX = "Weigh rounding errors by this importance matrix from llama-imatrix."
_ADAPTER = "Merge in this LoRA adapter: a PEFT folder, a Hub id or a GGUF file."
_PURE = "Give every matrix the same type, and none more bits."
_THREADS = "For the K and IQ types and for calibration. By default, one for each fast core."


@stoppable()
def quantize(
    model: ModelSource,
    out: Annotated[Path, Argument(metavar="OUT", help="The GGUF file to write.")],
    kind: Annotated[str, Option("--type", metavar="TYPE", help=_TYPES)] = "Q8_0",
    calibration: Annotated[Path | None, Option(metavar="TEXT_FILE", help=_CALIBRATION)] = None,
    calibration_tokens: Annotated[int | None, Option(metavar="N", help=_TOKENS)] = None,
    imatrix: Annotated[Path | None, Option(metavar="FILE", help=_IMATRIX)] = None,
    adapter: Annotated[str | None, Option(metavar="SOURCE", help=_ADAPTER)] = None,
    pure: Annotated[bool, Option("--pure", help=_PURE)] = False,
    threads: Annotated[int | None, Option(metavar="N", help=_THREADS)] = None,
) -> None:
    """Write a model as a GGUF file that llama.cpp also loads, and its vision tower as another."""
    from rich.filesize import decimal

    from dunnock.export.quantize import write_gguf

    paths = write_gguf(
        model,
        out,
        kind,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        imatrix=imatrix,
        adapter=adapter,
        pure=pure,
        threads=threads,
    )
    for path in paths:
        print(f"Wrote {path} ({decimal(path.stat().st_size)})", file=sys.stderr)
