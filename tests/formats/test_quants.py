import ctypes
import subprocess
import sys

import gguf
import numpy as np
import pytest

from dunnock.formats import quants

OURS = {"Q1_0", "Q2_0", "Q2_0_G128", "TQ2_0_G128"}


def values(columns=256):
    rows = np.random.default_rng(0).standard_normal((64, columns), np.float32)
    rows[0] = 0
    rows[1] = np.resize([127, 0.5, 1.5, -2.5, 0.49999997, -127, 63.5, -63.5], columns)  # ties
    return rows


@pytest.mark.parametrize("kind", gguf.GGMLQuantizationType, ids=lambda kind: kind.name)
def test_every_type_of_the_gguf_package_has_its_id_size_and_values(kind):
    assert quants.GGUF_KINDS[kind.value] == kind.name
    if kind.name != "Q8_1":  # the package has it with float32 scales, and ggml with float16
        assert quants.block_size(kind.name) == gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(0, 256, (3, quants.row_bytes(kind.name, 512)), "u1")
    try:
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(rows, kind)
    except NotImplementedError:
        assert (kind.name in quants.DECODABLE) == (kind.name in OURS)
    else:
        assert kind.name in quants.DECODABLE
        np.testing.assert_array_equal(quants.decode(rows, kind.name), expected)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_encoding_gives_the_bytes_of_the_gguf_package(kind):
    expected = gguf.quantize(values(), gguf.GGMLQuantizationType[kind]).view(np.uint8)
    np.testing.assert_array_equal(quants.encode(values(), kind), expected)


def test_bf16_keeps_what_is_not_finite():
    bits = np.array([[0x7F800001, 0xFFFFFFFF, 0x7F800000, 0xFF800000]], np.uint32)
    decoded = quants.decode(quants.encode(bits.view(np.float32), "BF16"), "BF16")
    np.testing.assert_array_equal(decoded, [[np.nan, np.nan, np.inf, -np.inf]])


@pytest.mark.parametrize("kind", sorted(OURS))
def test_one_and_two_bit_layouts_weight_by_weight(kind):
    count, size = quants.block_size(kind)
    codes, scale = np.random.default_rng(0).bytes(size - 2), np.float16(0.25).tobytes()
    block = codes + scale if kind == "TQ2_0_G128" else scale + codes
    if kind == "Q1_0":
        expected = [1 if codes[j // 8] >> j % 8 & 1 else -1 for j in range(count)]
    else:
        expected = [(codes[j // 4] >> 2 * (j % 4) & 3) - 1 for j in range(count)]
    if kind == "TQ2_0_G128":
        expected = [0 if level == 2 else level for level in expected]
    decoded = quants.decode(np.frombuffer(block * 2, np.uint8)[None], kind)
    assert (decoded * 4).tolist() == [expected * 2]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0"])
def test_one_and_two_bit_encoding_agrees_with_ggml(kind):
    import llama_cpp

    rows = values()
    ours = quants.encode(rows, kind)
    theirs = np.empty_like(ours)
    encode = getattr(llama_cpp.llama_cpp._lib, f"quantize_row_{kind.lower()}_ref")
    encode.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    encode(rows.ctypes.data, theirs.ctypes.data, rows.size)
    np.testing.assert_array_equal(ours, theirs)


def test_common_types_do_not_wait_for_the_gguf_package():
    code = """if True:
        import sys, numpy, dunnock.models.registry
        from dunnock.formats.tensor import Tensor
        for kind in ("F16", "BF16", "Q8_0"):
            Tensor.of("t", numpy.ones((2, 32))).converted(kind).floats()
        print({"gguf", "huggingface_hub"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
