"""SmolVLM-256M with its published weights."""

import io

import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from dunnock import LLM, SamplingParams
from dunnock.export.quantize import write_gguf
from tests.seeing import asking, saved
from tests.vision.oracles import Oracle, assert_agrees

pytestmark = pytest.mark.heavy
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def sign(text):
    """A JPEG that lies on its side, with the EXIF tag that sets it upright."""
    image, exif = Image.new("RGB", (800, 200), "white"), Image.Exif()
    ImageDraw.Draw(image).text((40, 50), text, "black", ImageFont.load_default(90))
    exif[0x0112] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def test_it_equals_transformers():
    import torch
    import transformers

    oracle = Oracle.__new__(Oracle)
    oracle.name = MODEL
    oracle.model = transformers.AutoModelForImageTextToText.from_pretrained(
        MODEL, dtype=torch.float32
    )
    oracle.tokenizer = oracle.processor = transformers.AutoProcessor.from_pretrained(MODEL)
    data = sign("Total 42.50")
    inputs = oracle.inputs(
        [asking(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), "Read it.")]
    )
    with LLM(MODEL, precision="f32") as llm, torch.no_grad():
        assert_agrees(llm, oracle, [asking(data, "Read it.")], inputs, tolerance=2e-3)


def test_it_reads_a_sign_at_8_bits(tmp_path):
    model, _ = write_gguf(MODEL, tmp_path / "smolvlm.gguf", "Q8_0")
    with LLM(model, max_image_tokens=200) as llm:
        for word in ("DUNNOCK", "SPARROW"):
            messages = [asking(sign(word), "What word is written here?")]
            answer = llm.chat(messages, SamplingParams(temperature=0, max_tokens=20))
            assert word in answer.text.upper()
