"""The top k of the logits, found on the device, so that whole rows need not be copied back."""

import numpy as np
import torch

from dunnock.backends.torch.device import Device
from dunnock.core.sequences import Rows

_SPARE = 8  # candidates past those asked for, so that a tie rarely straddles the cut
_MOST = 1024


def shortlist(device: Device, logits: torch.Tensor, top: int) -> Rows | None:
    """Candidates that include each row's `top` largest logits.

    None if sampling from the candidates could differ from sampling from the whole rows.
    """
    count = top + _SPARE
    if count > min(_MOST, logits.shape[1]):
        return None
    best = logits.topk(count)
    values, ids, lowest = device.download(best.values, best.indices, logits.amin(1))
    # The sampler refuses a row that is not finite, and gives a tie to the lowest id.
    finite = np.isfinite(lowest).all() and np.isfinite(values[:, 0]).all()
    if not finite or (values[:, :top] == values[:, -1:]).any():
        return None
    order = ids.argsort(axis=1)
    return Rows(np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1))
