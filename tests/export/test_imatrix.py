import struct

import gguf
import numpy as np
import pytest

from dunnock.errors import InvalidRequest
from dunnock.export.quantize import write_gguf
from tests.tiny import tiny_model

NAME = "blk.0.ffn_up_exps.weight"
# Each of the six experts has its own important column in every block, but the last was never used.
MEANS = np.where(np.arange(64) % 32 == np.arange(6)[:, None], 1024, 1).astype(np.float32)
MEANS[5] = 0


def write_imatrix(path, entries):
    if path.suffix == ".dat":
        parts = [struct.pack("<i", len(entries))]
        for name, means in entries.items():
            parts += [struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 4, means.size)]
            parts += [(4 * means).tobytes()]
        path.write_bytes(b"".join(parts))
        return path
    writer = gguf.GGUFWriter(path, "")
    for name, means in entries.items():
        counts = np.float32(2 ** np.arange(len(means)) * means.any(axis=1))[:, None]
        writer.add_tensor(f"{name}.in_sum2", means * counts)
        writer.add_tensor(f"{name}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stack(path):
    tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == NAME)
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "model", "granitemoe")


def test_each_expert_is_rounded_for_its_own_columns(folder, tmp_path, caplog):
    exact = stack(write_gguf(folder, tmp_path / "f32.gguf", "F32")[0])
    plain = stack(write_gguf(folder, tmp_path / "plain.gguf", "IQ4_NL")[0])
    results = []
    for name in ("imatrix.gguf", "imatrix.dat"):
        imatrix = write_imatrix(tmp_path / name, {NAME: MEANS})
        write_gguf(folder, out := tmp_path / f"with-{name}.gguf", "IQ4_NL", imatrix=imatrix)
        results.append(stack(out))
    np.testing.assert_array_equal(*results)
    for expert in range(5):
        before, after = ((each - exact)[expert, :, expert::32] for each in (plain, results[0]))
        assert after.std() < 0.5 * before.std()
    np.testing.assert_array_equal(results[0][5], plain[5])
    assert "rounded without it" in caplog.text


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({NAME: MEANS[:3]}, "another model: it has 192 values"),
        ({"blk.9.other.weight": MEANS}, "another model: it names none"),
        ({NAME: MEANS * np.float32("nan")}, "not finite"),
        ({}, "no statistics"),
    ],
)
def test_a_matrix_that_does_not_fit_is_refused(folder, tmp_path, name, entries, cause):
    imatrix = write_imatrix(tmp_path / name, entries)
    with pytest.raises(InvalidRequest, match=f"{cause}.*--calibration"):
        write_gguf(folder, tmp_path / "out.gguf", "Q4_0", imatrix=imatrix)


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
def test_a_damaged_file_is_refused_before_the_model_is_opened(tmp_path, name):
    whole = write_imatrix(path := tmp_path / name, {NAME: MEANS}).read_bytes()
    for data in (b"", b"Some calibration text.", whole[:30], whole[:-40]):
        path.write_bytes(data)
        with pytest.raises(InvalidRequest, match="as an importance matrix"):
            write_gguf(tmp_path / "absent", tmp_path / "out.gguf", "Q4_0", imatrix=path)
