import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from dunnock import LLM
from dunnock.export.quantize import write_gguf
from tests.seeing import asking, noise, saved
from tests.vision.oracles import MODELS, Oracle, assert_agrees

pytestmark = pytest.mark.heavy
PROCESSED = [name for name in MODELS if name != "lfm2"]
KINDS = ["idefics3", "qwen35", "gemma3", "gemma4-small"]
CONVERSATION = [
    asking("Hello ", noise(70, 50), noise(30, 90, seed=1), " the bird"),
    asking("It sings.", role="assistant"),
    asking(noise(41, 41, seed=2), "And this?"),
]


@pytest.fixture(scope="module")
def oracle_of(tmp_path_factory):
    made = {}
    return lambda name: (
        made.get(name) or made.setdefault(name, Oracle(tmp_path_factory.mktemp(name), name))
    )


@pytest.mark.parametrize("backend", ["cpu", "reference", "torch"])
@pytest.mark.parametrize("name", PROCESSED)
def test_several_images_in_several_turns(oracle_of, name, backend):
    oracle = oracle_of(name)
    with LLM(oracle.folder, backend=backend, precision="f32") as llm:
        assert_agrees(llm, oracle, CONVERSATION)


@pytest.mark.parametrize("name", PROCESSED)
def test_a_written_gguf_and_its_mmproj(oracle_of, name, tmp_path):
    oracle = oracle_of(name)
    model, _ = write_gguf(oracle.folder, tmp_path / "model.gguf", "F32")
    with LLM(model, precision="f32") as llm:
        assert_agrees(llm, oracle, CONVERSATION)


def _turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(noise(70, 40), "JPEG", exif=exif)


def _files():
    photo, alpha = noise(70, 40), noise(70, 40, seed=1).convert("L")
    clear = photo.copy()
    clear.putalpha(alpha)
    return {
        **{f"EXIF {orientation}": _turned(orientation) for orientation in range(2, 9)},
        "transparent": saved(clear),
        "grey and transparent": saved(clear.convert("LA")),
        "palette with a clear colour": saved(photo.quantize(16), transparency=3),
        "grey": saved(alpha, "JPEG"),
        "black and white": saved(alpha.convert("1")),
        "CMYK": saved(photo.convert("CMYK"), "JPEG"),
        "progressive": saved(photo, "JPEG", progressive=True),
        "WebP": saved(clear, "WEBP"),
        "GIF": saved(photo, "GIF", save_all=True, append_images=[noise(70, 40, seed=2)]),
        "BMP": saved(photo, "BMP"),
        "TIFF": saved(photo, "TIFF", tiffinfo={0x0112: 6}),
        "one pixel": saved(noise(1, 1)),
        "a thin strip": saved(noise(400, 2)),
        "a tall strip": saved(noise(2, 400)),
    }


@pytest.mark.parametrize("name", KINDS)
def test_files_of_every_sort(oracle_of, name):
    oracle = oracle_of(name)
    with LLM(oracle.folder, precision="f32") as llm:
        for data in _files().values():
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
            assert_agrees(
                llm, oracle, [asking(data, "What?")], oracle.inputs([asking(image, "What?")])
            )


@pytest.mark.parametrize("name", KINDS)
def test_pictures_of_any_size_give_the_same_tokens(oracle_of, name):
    oracle, random = oracle_of(name), np.random.default_rng(0)
    with LLM(oracle.folder, precision="f32") as llm:
        for width, height in np.exp(random.uniform(0.7, 5.9, (150, 2))).astype(int):
            messages = [asking(noise(width, height))]
            expected = oracle.inputs(messages)["input_ids"][0].tolist()
            assert llm.model.chat_template.encode(messages) == expected, (width, height)


# For each size of picture: the columns and rows of tiles, and the size of the whole or of its
# thumbnail. Lfm2VlImageProcessor of transformers 5.27 gave these, with `LFM2_PROCESSOR`.
LFM2_LAYOUTS = {
    (1, 1): ((1, 1), (16, 16)),
    (13, 9): ((1, 1), (24, 16)),
    (30, 33): ((1, 1), (32, 32)),
    (44, 44): ((2, 2), (32, 32)),
    (48, 48): ((2, 2), (32, 32)),
    (70, 40): ((2, 1), (40, 24)),
    (40, 130): ((1, 3), (16, 56)),
    (200, 190): ((2, 2), (32, 24)),
    (120, 10): ((1, 1), (120, 8)),
    (50, 52): ((2, 2), (24, 32)),
}


@pytest.mark.parametrize("backend", ["cpu", "reference", "torch", "from a GGUF"])
def test_lfm2(oracle_of, backend, tmp_path):
    import torch

    oracle = oracle_of("lfm2")
    source = oracle.folder
    if backend == "from a GGUF":
        (source, _), backend = write_gguf(source, tmp_path / "model.gguf", "F32"), "cpu"
    with LLM(source, backend=backend, precision="f32") as llm:
        for size, ((columns, rows), whole) in LFM2_LAYOUTS.items():
            image, crops, text = noise(*size), [], ""
            stretched = image.resize((32 * columns, 32 * rows), Image.BILINEAR)
            for row, column in np.ndindex(rows, columns) if rows * columns > 1 else ():
                crops.append(
                    stretched.crop((32 * column, 32 * row, 32 * column + 32, 32 * row + 32))
                )
                text += f"<|img_row_{row + 1}_col_{column + 1}|>" + "<image>" * 16
            text += "<|img_thumbnail|>" * bool(crops) + "<image>" * (whole[0] * whole[1] // 64)
            crops.append(image.resize(whole, Image.BILINEAR))
            pixels, mask = torch.zeros(len(crops), 96, 48), torch.zeros(len(crops), 96)
            for index, crop in enumerate(crops):
                values = (np.asarray(crop) / 127.5 - 1).reshape(crop.height // 4, 4, -1, 4, 3)
                patches = torch.tensor(values.swapaxes(1, 2).reshape(-1, 48))
                pixels[index, : len(patches)], mask[index, : len(patches)] = patches, 1
            content = f"<|image_start|>{text}<|image_end|>What?"
            inputs = oracle.tokenizer.apply_chat_template(
                [asking(content)], add_generation_prompt=True, return_tensors="pt"
            )
            shapes = torch.tensor([(crop.height // 4, crop.width // 4) for crop in crops])
            inputs |= {
                "pixel_values": pixels,
                "pixel_attention_mask": mask,
                "spatial_shapes": shapes,
            }
            assert_agrees(llm, oracle, [asking(image, "What?")], inputs)
