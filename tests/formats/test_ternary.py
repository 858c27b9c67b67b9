import os

import numpy as np
import pytest

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats.checkpoint import open_checkpoint
from tests.gguf_files import write


def ternary(group, scale_first, rows=16):
    """The values of a [rows, 256] matrix, and its bytes."""
    random = np.random.default_rng(0)
    codes = random.integers(0, 3, (rows * 256 // group, group))
    scales = random.uniform(0.01, 0.05, (len(codes), 1)).astype(np.float16)
    packed = (codes.reshape(len(codes), -1, 4) @ [1, 4, 16, 64]).astype(np.uint8)
    fields = [scales.view(np.uint8), packed][:: 1 if scale_first else -1]
    return ((codes - 1) * scales).reshape(rows, 256), np.hstack(fields).tobytes()


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(
    ("type_id", "group", "scale_first", "kind"),
    [
        (42, 64, True, "Q2_0"),
        (42, 128, True, "Q2_0_G128"),
        (42, 128, False, "TQ2_0_G128"),
        (142, 128, True, "Q2_0_G128"),
    ],
)
def test_each_layout_is_recognized(tmp_path, type_id, group, scale_first, kind, last):
    values, data = ternary(group, scale_first)
    tensors = {"w": (type_id, values.shape, data)} | ({} if last else {"norm": np.ones(8)})
    tensor = open_checkpoint(write(tmp_path / "m.gguf", {}, tensors)).tensors["w"]
    assert tensor.kind == kind
    np.testing.assert_array_equal(tensor.floats(), values)


@pytest.mark.parametrize(
    "tensor",
    [
        (42, (16, 256), b"\x11" * 1088),  # ternary in either order
        (42, (16, 256), b"\xff" * 1088),  # in neither
        (42, (1, 128), bytes(36)),  # padding hides the size of a block
    ],
)
def test_what_stays_ambiguous_is_refused(tmp_path, tensor):
    with pytest.raises(UnsupportedModel, match="ambiguous"):
        open_checkpoint(write(tmp_path / "m.gguf", {}, {"w": tensor}))


def test_a_cut_off_file_is_not_taken_for_the_smaller_layout(tmp_path):
    values, data = ternary(64, True)
    path = write(tmp_path / "m.gguf", {}, dict.fromkeys("ab", (42, values.shape, data)))
    os.truncate(path, path.stat().st_size - 64)
    with pytest.raises(BadModel, match="cut off"):
        open_checkpoint(path)
