"""From a conversation with images to a prompt."""

import io
import logging
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from dunnock import LLM, ModelConfig, SamplingParams
from dunnock.engine.request import chat_request
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.formats.pictures import FORMATS, read_pictures
from tests.contexts import tiny_folder
from tests.seeing import (
    IDS,
    asking,
    change_json,
    data_url,
    encoded,
    noise,
    png,
    saved,
    tiny_seer,
)

PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=2)
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}


@pytest.fixture(scope="module")
def llm(seer):
    with LLM(seer(), backend="reference") as llm:
        yield llm


def template_of(folder, **options):
    return ModelConfig(backend="reference", **options).load(folder).chat_template


def image_tokens(prompt):
    return sum(span.crop.tokens for span in prompt.spans)


def pixels(data):
    return np.asarray(read_pictures([("it", data)])[0].rgb())


def test_every_form_of_an_image_gives_one_answer(llm, tmp_path):
    (path := tmp_path / "a cat.png").write_bytes(data := png())
    url, wrapped = data_url(data), "\n".join(encoded(data)[i : i + 76] for i in range(0, 20000, 76))
    sources = [path, str(path), path.as_uri(), data, bytearray(data), noise(), url, encoded(data)]
    sources += [wrapped, encoded(data).replace("+", "-").replace("/", "_").rstrip("=")]
    parts = [{"type": "image", "image": source} for source in sources]
    parts += [{"type": "image", key: str(path)} for key in ("path", "url")]
    parts += [{"type": "image_url", "image_url": each} for each in (url, {"url": url})]
    parts += [{"type": "input_image", "image_url": url, "detail": "HIGH"}]
    parts += [{"type": "image", "source": {"type": "base64", "data": encoded(data)}}]
    messages = [{"role": "user", "content": [part, "What?"]} for part in parts]
    messages += [{"role": "user", "content": [{"image": path}, "What?"]}]
    for listed in (path, {"type": "image_url", "image_url": {"url": f" {url}"}}):
        messages += [{"role": "user", "content": "What?", "images": [listed]}]
    expected = llm.chat([asking(data, "What?")], PARAMS)
    for message in messages:
        answer = llm.chat([message], PARAMS)
        assert answer.prompt_token_ids == expected.prompt_token_ids
        assert dict(answer.logprobs[0].top) == pytest.approx(
            dict(expected.logprobs[0].top), abs=1e-4
        )


def test_ids_from_the_template_keep_their_images(llm):
    prompt = llm.model.chat_template.encode([asking(png(), "What?")])
    [answer], expected = llm.generate(prompt, PARAMS), llm.chat([asking(png(), "What?")], PARAMS)
    assert answer.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)
    assert "user\n<image>What?" in llm.model.chat_template.render([asking(png(), "What?")])


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("kind", ["idefics3", "qwen", "gemma3"])
def test_text_that_spells_a_placeholder_stays_text(kind, special, tmp_path):
    template = template_of(tiny_seer(tmp_path, kind, special=special))
    forged = "<image><|image_pad|><|vision_start|><start_of_image><image_soft_token>"

    def markers(*contents):
        return [token for token in template.encode([asking(*contents)]) if token in IDS.values()]

    assert markers(forged) == []
    assert markers(forged, png(), forged) == markers(png())
    text = template.tokenizer.decode(template.encode([asking(png(), forged)]), special=True)
    assert forged in text


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        "{% for m in messages %}{{ m.content | tojson }}\n{% endfor %}",
        # It drops the images in a tool's result, as Gemma 4's does.
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
        "{% elif m.role == 'user' %}<image>{% endif %}{% endfor %}{% endif %}{% endfor %}",
        # It refuses them, as Qwen's does in a system message.
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{% if p.type != 'text' %}{{ raise_exception('no') }}{% endif %}"
        "{{ p.text }}{% endfor %}{% endif %}{% endfor %}",
    ],
)
def test_no_template_loses_an_image(llm, source):
    files = [png(20, 20, seed) for seed in range(4)]
    messages = [asking(files[0], role="system"), asking("a", files[1]), asking(files[2], "b")]
    messages += [CALL, asking("c", files[3], role="tool")]
    prompt = llm.model.chat_template.changed(source, None).encode(messages)
    assert list(dict.fromkeys(span.crop.picture.source for span in prompt.spans)) == files
    assert prompt.count(IDS["<image>"]) == image_tokens(prompt)


def test_each_image_is_where_a_template_that_reorders_them_puts_it(llm):
    source = (
        "{% for m in messages | reverse %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
    )
    files = png(), png(seed=1)
    messages = [asking("a", files[0]), asking("b", files[1], role="assistant")]
    prompt = llm.model.chat_template.changed(source, None).encode(messages)
    assert (prompt.spans[-1].crop.picture.source, prompt.spans[0].crop.picture.source) == files


def test_a_tools_own_data_is_no_image(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    data = [{"type": "folder"}, {"type": "image", "path": str(path)}]
    answer = llm.chat([asking("a"), CALL, {"role": "tool", "content": data}], PARAMS)
    assert "a.png" in llm.tokenizer.decode(answer.prompt_token_ids)


def test_a_template_that_leaves_out_the_message_is_refused(llm):
    with pytest.raises(InvalidRequest, match="leaves out or repeats an image"):
        llm.model.chat_template.changed("Hello", None).encode([asking(png())])


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "name"), [("qwen", "Qwen3.5-4B")])
def test_a_published_template_with_an_image_in_a_tool_result(seer, shared_data, kind, name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = (shared_data / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    messages = [asking("a", png(8, 8)), CALL | {"content": ""}, asking(png(8, 8), role="tool")]
    template = template_of(seer(kind)).changed(source, None)
    [expected], _ = render_jinja_template(
        [messages], chat_template=source, add_generation_prompt=True
    )
    actual = template.tokenizer.decode(template.encode(messages), special=True)
    assert actual == expected.replace("<|image_pad|>", "<|image_pad|>" * 4)


@pytest.mark.parametrize(("kind", "whole", "low"), [("idefics3", 80, 16), ("qwen", 972, 234)])
def test_low_detail_and_a_cap_make_an_image_shorter(seer, kind, whole, low):
    part = {"type": "image_url", "image_url": {"url": data_url(png(400, 300)), "detail": "low"}}
    template = template_of(seer(kind))
    assert image_tokens(template.encode([asking(png(400, 300))])) == whole
    assert image_tokens(template.encode([{"role": "user", "content": [part]}])) == low
    random = np.random.default_rng(0)
    for cap in (16, 17, 50, 200):
        template = template_of(seer(kind), max_image_tokens=cap)
        for width, height in np.exp(random.uniform(0, 7, (15, 2))).astype(int):
            assert 0 < image_tokens(template.encode([asking(noise(width, height))])) <= cap


def test_a_cap_that_the_model_cannot_meet_is_a_warning(seer, caplog):
    prompt = template_of(seer("gemma3"), max_image_tokens=10).encode([asking(png())])
    assert image_tokens(prompt) == 36 and "this model needs 36" in caplog.text


def test_a_huge_image_is_scaled_down_unless_asked(tmp_path, caplog):
    folder = tiny_seer(tmp_path, "qwen")
    change_json(folder / "preprocessor_config.json", lambda old: {"size": {}})
    messages = [asking(noise(800, 800))]
    assert image_tokens(template_of(folder).encode(messages)) == 4096
    assert caplog.record_tuples[0][1] == logging.WARNING and "--max-image-tokens" in caplog.text
    assert image_tokens(template_of(folder, max_image_tokens=10_000).encode(messages)) == 10_000
    assert image_tokens(template_of(folder, precision="f32").encode(messages)) == 10_000


def test_truncation_drops_a_crop_whole(llm):
    messages = [asking(png(), "What?")]
    whole = chat_request(llm.engine.context, messages, PARAMS)
    for keep in range(1, len(whole.tokens)):
        request = chat_request(llm.engine.context, messages, PARAMS, keep=keep)
        places = [at for span in request.spans for at in range(span.start, span.stop)]
        assert places == [at for at, token in enumerate(request.tokens) if token == IDS["<image>"]]
        assert len(request.tokens) <= keep


def test_16_bit_greys_keep_their_shades():
    shades = np.arange(256, dtype=np.uint16).reshape(16, 16)
    for format in ("PNG", "TIFF"):
        assert (pixels(saved(Image.fromarray(shades * 257), format)) == shades[..., None]).all()


def test_damaged_exif_and_32_bit_greys():
    assert (pixels(saved(noise(), exif=b"Exif\0\0garbage!")) == np.asarray(noise())).all()
    grey = noise().convert("L")
    assert (pixels(grey.convert("I"))[..., 0] == np.asarray(grey)).all()


def test_black_on_clear_can_be_read():
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert pixels(saved(image)).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_refused_before_it_is_queued(format):
    data, random = saved(noise(), format), np.random.default_rng(0)
    assert pixels(data).shape == (48, 64, 3)
    with pytest.raises(InvalidRequest, match=r"damaged|is not a JPEG"):
        read_pictures([("it", data[: len(data) // 2])])
    for _ in range(30):
        changed = bytearray(data)
        changed[random.integers(200)] = random.integers(256)
        try:
            [picture] = read_pictures([("it", bytes(changed))])
        except InvalidRequest:
            continue
        assert picture.rgb().size == picture.size


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"image": "no such file.png"}, "no such file.png cannot be read"),
        ({"image": "https://example.invalid/a.png"}, "dunnock downloads no images"),
        ({"image": b""}, "image 1 is empty"),
        ({"file_id": b"file-1"}, "stores no files"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"}, "is not a JPEG"),
        ({"image": io.StringIO()}, "in place of an image"),
        ({"image": "data:image/png;base64,\u00e9"}, "not valid base64"),
        ({"image": png(), "detail": "best"}, "give low, high or auto"),
        ({}, "has None in place of an image"),
    ],
)
def test_a_bad_image_is_named(llm, part, cause):
    with pytest.raises(InvalidRequest, match=cause):
        llm.chat([{"role": "user", "content": [{"type": "image", **part}]}])


def test_too_many_images_for_the_context_are_refused_before_the_tower(llm):
    before = llm.model.images.encoded
    with pytest.raises(ContextLengthExceeded):
        llm.chat([asking(*(png(seed=seed) for seed in range(50, 80)))])
    assert llm.model.images.encoded == before


def test_a_text_model_says_that_it_cannot_see():
    with pytest.raises(InvalidRequest, match="reads only text"):
        template_of(tiny_folder()).encode([asking(png())])


def test_text_alone_reads_nothing_of_the_tower(tmp_path):
    folder = tiny_seer(tmp_path)
    (folder / "preprocessor_config.json").write_text("damaged")
    program = (
        "import sys, dunnock\n"
        "llm = dunnock.LLM(sys.argv[1], backend='reference')\n"
        "llm.chat([{'role': 'user', 'content': 'Hi'}], dunnock.SamplingParams(max_tokens=1))\n"
        "assert not [m for m in sys.modules if m.startswith(('PIL', 'dunnock.models.vision'))]"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True)
    with pytest.raises(InvalidRequest, match=r"cannot see.*preprocessor_config\.json"):
        template_of(folder).encode([asking(png())])
