"""A file on the Hub, read only as far as its header, so that a model can be refused early."""

from pathlib import Path

import numpy as np

from dunnock.formats import quants
from dunnock.formats.files import File
from dunnock.formats.tensor import Bytes, Tensor

_FIRST_BYTES = 1 << 16
_TIMEOUT_SECONDS = 30


class NoPreview(Exception):
    """The Hub did not give part of a file. The download is tried all the same."""


class RemoteFile(File):
    """Its tensors have their true types and shapes, and stand-in values that need no download."""

    def __init__(self, repo: str, commit: str, name: str) -> None:
        from huggingface_hub import hf_hub_url

        self.path = Path(repo, name)
        self._url = hf_hub_url(repo, name, revision=commit)
        self._start, self.size = self._fetch(0, _FIRST_BYTES)

    def read(self, offset: int, size: int) -> Bytes:
        self.require(offset + size, "its data")
        data = self._start[offset : offset + size]
        if len(data) < size:
            data = self._fetch(offset, size)[0]
        return np.frombuffer(data, np.uint8)

    def tensor(self, name: str, kind: str, shape: tuple[int, ...], offset: int) -> Tensor:
        def read(start: int, stop: int) -> Bytes:
            row = np.zeros((1, quants.row_bytes(kind, shape[-1])), np.uint8)
            if kind in ("F32", "F16", "BF16"):  # a scale or a divisor of 0 would count as damage
                row = quants.encode(np.ones((1, shape[-1]), np.float32), kind)
            return np.broadcast_to(row, (stop - start, row.shape[1]))

        super().tensor(name, kind, shape, offset)  # which checks that the file is long enough
        return Tensor(name, kind, shape, read)

    def _fetch(self, offset: int, size: int) -> tuple[bytes, int]:
        """These bytes, or as many as there are, and the size of the whole file."""
        from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

        headers = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET",
                self._url,
                headers=build_hf_headers() | headers,
                follow_redirects=True,
                timeout=_TIMEOUT_SECONDS,
            ) as reply:
                reply.raise_for_status()
                is_part = reply.status_code == 206  # a mirror may send the whole file instead
                length = reply.headers["Content-Range" if is_part else "Content-Length"]
                total, skipped = int(length.rpartition("/")[2]), 0 if is_part else offset
                data = bytearray()
                for chunk in reply.iter_bytes():
                    data += chunk[skipped:]
                    skipped = max(0, skipped - len(chunk))
                    if len(data) >= size:
                        break
        except Exception as error:  # the HTTP library under the client differs between releases
            raise NoPreview from error
        if len(data) < min(size, total - offset):
            raise NoPreview
        return bytes(data[:size]), total
