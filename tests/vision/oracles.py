"""Small random models of every family that sees, as transformers builds and runs them."""

import numpy as np

from dunnock import SamplingParams
from tests.models.made import SIZES, made
from tests.seeing import IDS, QWEN, SIGLIP, VOCABULARY, add_markers, change_json

_TEXT = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 32}
_TEXT |= {"max_position_embeddings": 1024}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA |= _TEXT | {"sliding_window": 24, "num_hidden_layers": 4}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4_TOWER = SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 1024}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_MROPE = {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [8, 5, 3]}}
_DEEPSTACK = QWEN | {"depth": 3, "deepstack_visual_indexes": [0, 2]}
_QWEN = {"image_token_id": IDS["<|image_pad|>"], "video_token_id": IDS["<|video_pad|>"]}
_TILED = {"image_token_id": IDS["<image>"], "vision_config": SIGLIP | {"image_size": 32}}
_TILED |= {"text_config": _TEXT | {"model_type": "llama"}, "pad_token_id": 1}
_SOFT = {"image_token_id": IDS["<|image|>"]}

# Each model's class, kind of markers, and config.
MODELS = {
    "idefics3": ("Idefics3", "idefics3", _TILED),
    "smolvlm": ("SmolVLM", "idefics3", _TILED),
    "qwen35": ("Qwen3_5", "qwen", _QWEN | {"text_config": _TEXT | _DELTA, "vision_config": QWEN}),
    "qwen35moe": (
        "Qwen3_5Moe",
        "qwen",
        _QWEN
        | {"text_config": _TEXT | _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32}}
        | {"vision_config": QWEN},
    ),
    "qwen3vl": (
        "Qwen3VL",
        "qwen",
        _QWEN | {"text_config": _TEXT | _MROPE, "vision_config": _DEEPSTACK},
    ),
    "qwen3vlmoe": (
        "Qwen3VLMoe",
        "qwen",
        _QWEN
        | {"text_config": _TEXT | _MROPE | _EXPERTS | {"num_hidden_layers": 3}}
        | {"vision_config": _DEEPSTACK},
    ),
    "gemma3": (
        "Gemma3",
        "gemma3",
        {"text_config": _GEMMA | {"query_pre_attn_scalar": 32}, "mm_tokens_per_image": 36}
        | {"vision_config": SIGLIP | {"image_size": 48, "vision_use_head": False}}
        | {"image_token_index": IDS["<image_soft_token>"]},
    ),
    "gemma4-small": (
        "Gemma4",
        "gemma4",
        _SOFT
        | {"text_config": _GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}}
        | {"vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}},
    ),
    "gemma4-large": (
        "Gemma4",
        "gemma4",
        _SOFT
        | {"vision_config": _GEMMA4_TOWER | {"standardize": True}}
        | {
            "text_config": _GEMMA4
            | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        },
    ),
    "gemma4-unified": (
        "Gemma4Unified",
        "gemma4",
        _SOFT
        | {"text_config": _GEMMA | {"global_head_dim": 64}}
        | {"vision_config": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64}},
    ),
    "lfm2": (
        "Lfm2Vl",
        "lfm2",
        {"image_token_id": IDS["<image>"], "projector_hidden_size": 96}
        | {"vision_config": SIGLIP | {"num_patches": 36, "vision_use_head": False}}
        | {"text_config": _TEXT | {"layer_types": ["conv", "full_attention"], "head_dim": 16}},
    ),
}
LFM2_PROCESSOR = {"encoder_patch_size": 4, "tile_size": 32, "max_tiles": 4}
LFM2_PROCESSOR |= {"min_image_tokens": 4, "max_image_tokens": 16}


class Oracle:
    """Saves a model in `folder`. `processor` is None for LFM2, whose own needs torchvision."""

    def __init__(self, folder, name, **vision):
        import torch

        prefix, self.kind, config = MODELS[name]
        config = config | {"vision_config": config["vision_config"] | vision}
        self.folder, self.name = folder, name
        self.model = made(folder, f"{prefix}ForConditionalGeneration", **config)
        for key, buffer in self.model.named_buffers():
            if key.endswith(("put_min", "put_max")):
                buffer.fill_(1.2 if key.endswith("max") else -1.5)
            elif ".std_" in key:
                buffer.copy_(1 + torch.rand_like(buffer))
        self.model.save_pretrained(folder)
        add_markers(folder, self.kind)
        self.processor = self._processor()

    def _processor(self):
        import transformers as hf

        roles = {
            "gemma3": ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
            "gemma4": ("<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>"),
        }.get(self.kind, ())
        names = (f"{role}_token" for role in ("boi", "image", "eoi", "boa", "audio", "eoa"))
        self.tokenizer = tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(
            self.folder, extra_special_tokens=dict(zip(names, roles, strict=False))
        )
        if self.kind == "lfm2":
            change_json(self.folder / "preprocessor_config.json", lambda old: LFM2_PROCESSOR)
            return None
        if self.kind == "idefics3":
            sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
            images = hf.Idefics3ImageProcessorPil(**sizes)
            processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=16)
        elif self.kind == "qwen":
            size = {"shortest_edge": 256, "longest_edge": 6400}
            images = hf.Qwen2VLImageProcessorPil(size=size, patch_size=4)
            processor = _without_others(hf.Qwen3VLProcessor)(images, tokenizer)
        elif self.kind == "gemma3":
            images = hf.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
            processor = hf.Gemma3Processor(images, tokenizer, image_seq_length=36)
        else:
            images = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
            # The 12B's own processor needs torchvision. It gives these larger patches.
            large = hf.Gemma4ImageProcessorPil(
                patch_size=12, pooling_kernel_size=1, max_soft_tokens=70
            )
            own = large if self.name == "gemma4-unified" else images
            processor = _without_others(hf.Gemma4Processor)(None, own, tokenizer, None)
        images.save_pretrained(self.folder)
        return processor

    def inputs(self, messages):
        """`messages` hold PIL images."""
        parts = [part for each in messages for part in each["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.processor(text=[text], images=[images], padding=False, return_tensors="pt")

    def logprobs(self, inputs, answer):
        """[len(answer), vocabulary], as `generate` gives them when it is made to say `answer`."""
        length = inputs["input_ids"].shape[1]
        output = self.model.generate(
            **inputs,
            max_new_tokens=len(answer),
            do_sample=False,
            # Only with this cache does the 12B keep its global layers causal, as it says they are.
            cache_implementation="static" if self.name == "gemma4-unified" else None,
            eos_token_id=[],
            prefix_allowed_tokens_fn=lambda row, ids: [answer[len(ids) - length]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return np.stack([row[0].log_softmax(-1).numpy() for row in output.logits])


def _without_others(processor):
    """The class, allowing None for its processors of video and sound, which need torchvision."""
    return type(processor.__name__, (processor,), {"check_argument_for_proper_class": _nothing})


def _nothing(*arguments):
    pass


PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=50)


def assert_agrees(llm, oracle, messages, inputs=None, tolerance=2e-4):
    """The prompt's tokens, and the likeliest rivals of each of a few tokens that follow."""
    inputs = inputs or oracle.inputs(messages)
    completion = llm.chat(messages, PARAMS)
    assert completion.prompt_token_ids == inputs["input_ids"][0].tolist()
    expected = oracle.logprobs(inputs, completion.token_ids)
    for row, entry in zip(expected, completion.logprobs, strict=True):
        tokens, actual = zip(*entry.top, strict=True)
        np.testing.assert_allclose(actual, row[list(tokens)], atol=tolerance)
