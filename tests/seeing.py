"""Small random models that can see, and pictures for them. None of this needs PyTorch."""

import base64
import io
import json

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.tiny import tiny_model

VOCABULARY = 384
_TILES = [(row, column) for row in range(1, 5) for column in range(1, 5)]
MARKERS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>", "<|video|>", "<|audio>", "<|audio|>", "<audio|>"),
    *("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"),
    *(f"<row_{row}_col_{column}>" for row, column in _TILES),
    *(f"<|img_row_{row}_col_{column}|>" for row, column in _TILES),
]
IDS = {marker: 320 + index for index, marker in enumerate(MARKERS)}
WRITTEN = {
    "idefics3": "<image>",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "lfm2": "<image>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def add_markers(folder, kind, *, special=True):
    """Give the tokenizer of `tests.tiny` every family's markers, and a template for images."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": id, "content": text, "special": special, **flags} for text, id in IDS.items()]
    change_json(
        folder / "tokenizer.json", lambda old: {"added_tokens": old["added_tokens"] + added}
    )
    template = _TEMPLATE.replace("IMAGE", WRITTEN[kind])
    change_json(folder / "tokenizer_config.json", lambda old: {"chat_template": template})


def change_json(path, changes):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | changes(old)))


def tiny_seer(folder, kind="idefics3", seed=0, *, special=True):
    """A folder of a model with a tower of two layers and patches of 4 pixels.

    idefics3 has tiles of 16 tokens, up to four and the whole. qwen is a hybrid with M-RoPE, with
    a token for each 8 by 8 pixels. gemma3 has a window of 24, and blocks of 36 tokens.
    """
    family = {"idefics3": "llama", "qwen": "qwen35", "gemma3": "gemma3"}[kind]
    folder = tiny_model(folder, family, vocab_size=VOCABULARY, max_position_embeddings=2048)
    add_markers(folder, kind, special=special)
    config, processor, shapes = _TOWERS[kind]
    random = np.random.default_rng(seed)
    weights = load_file(folder / "model.safetensors")
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        is_norm = len(shape) == 1 and name.endswith("weight")
        weights[name] = is_norm + values * np.float32(np.prod(shape[1:] or 25) ** -0.5)
    save_file(weights, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _with_biases(prefix, shapes):
    return {
        f"{prefix}{stem}.{part}": shape if part == "weight" else shape[:1]
        for stem, shape in shapes.items()
        for part in ("weight", "bias")
    }


def _siglip(prefix, positions):
    layer = {f"self_attn.{part}_proj": (32, 32) for part in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (32,), "layer_norm2": (32,), "mlp.fc1": (64, 32), "mlp.fc2": (32, 64)}
    shapes = {f"encoder.layers.{i}.{stem}": shape for i in (0, 1) for stem, shape in layer.items()}
    shapes |= {"embeddings.patch_embedding": (32, 3, 4, 4), "post_layernorm": (32,)}
    table = {f"{prefix}embeddings.position_embedding.weight": (positions, 32)}
    return _with_biases(prefix, shapes) | table


def _qwen():
    layer = {"attn.qkv": (96, 32), "attn.proj": (32, 32), "norm1": (32,), "norm2": (32,)}
    layer |= {"mlp.linear_fc1": (64, 32), "mlp.linear_fc2": (32, 64)}
    shapes = {f"blocks.{i}.{stem}": shape for i in (0, 1) for stem, shape in layer.items()}
    shapes |= {"patch_embed.proj": (32, 3, 2, 4, 4), "merger.norm": (32,)}
    shapes |= {"merger.linear_fc1": (128, 128), "merger.linear_fc2": (64, 128)}
    return _with_biases("model.visual.", shapes) | {"model.visual.pos_embed.weight": (36, 32)}


SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "patch_size": 4}
SIGLIP |= {"num_attention_heads": 2}
QWEN = {"hidden_size": 32, "intermediate_size": 64, "depth": 2, "num_heads": 2, "patch_size": 4}
QWEN |= {"num_position_embeddings": 36, "out_hidden_size": 64}
_TOWERS = {
    "idefics3": (
        {"model_type": "idefics3", "vision_config": SIGLIP | {"image_size": 32}},
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        _siglip("model.vision_model.", 64)
        | {"model.connector.modality_projection.proj.weight": (64, 128)},
    ),
    "qwen": (
        {"model_type": "qwen3_5", "vision_config": QWEN},
        {"size": {"shortest_edge": 256, "longest_edge": 64 * 1024}},
        _qwen(),
    ),
    "gemma3": (
        {"model_type": "gemma3", "mm_tokens_per_image": 36}
        | {"vision_config": SIGLIP | {"image_size": 48}},
        {},
        _siglip("vision_tower.vision_model.", 144)
        | {"multi_modal_projector.mm_soft_emb_norm.weight": (32,)}
        | {"multi_modal_projector.mm_input_projection_weight": (32, 64)},
    ),
}


def noise(width=64, height=48, seed=0):
    values = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(values)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png(width=64, height=48, seed=0):
    return saved(noise(width, height, seed))


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def asking(*contents, role="user"):
    """A message. Each string is text, and anything else is an image."""
    parts = [
        {"type": "text", "text": each} if type(each) is str else {"type": "image", "image": each}
        for each in contents
    ]
    return {"role": role, "content": parts}
