"""Tiny models with chat templates, and a way to put words in their mouths."""

import json

import numpy as np

from dunnock.engine import generation
from dunnock.sampling.sampler import Sampler
from tests.tiny import tiny_model

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call|>"),
]
HARMONY = [
    *("<|return|>", "<|constrain|>", "<|channel|>", "<|start|>"),
    *("<|end|>", "<|message|>", "<|call|>"),
]
# Enough of a template to be known as one that reasons and takes tools, with no outside file.
THINKER = (
    "{# <tool_call> <think> </think> #}{{ tools | tojson if tools else '' }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls else '' }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)
HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}


def tool(name="weather", parameters=WEATHER, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def hermes(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def talker(folder, source=THINKER, markers="added", spellings=MARKERS):
    """`markers` says what its vocabulary makes of `spellings`: "special", "added" or "spelled"."""
    size = 320 + len(spellings)
    folder = tiny_model(folder, vocab_size=size, max_position_embeddings=4096, num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    document = json.loads((folder / "tokenizer.json").read_text())
    flags = document["added_tokens"][0] | {"special": markers == "special"}
    for token, marker in enumerate(spellings if markers != "spelled" else (), 320):
        document["added_tokens"].append(flags | {"id": token, "content": marker})
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return folder


def script(monkeypatch, tokenizer, text):
    """Every answer is now `text`, or `text(prompt)`, as far as its constraint allows."""

    class Scripted(Sampler):
        said = b""

        def __init__(self, params, *, prompt, **options):
            super().__init__(params, prompt=prompt, **options)
            self.whole = (text(tokenizer.decode(prompt)) if callable(text) else text).encode()

        def sample(self, logits, allowed=None):
            whole, logits = self.whole, np.array(logits)
            if whole.startswith(self.said):
                rest = whole[len(self.said) :]
                spellings = (tokenizer.token_to_bytes(t, True) for t in range(len(logits)))
                for token, data in enumerate(spellings):
                    logits[token] += 100 * len(data) * rest.startswith(data)
                logits[min(tokenizer.end_tokens)] += 100 * (not rest)
            return super().sample(logits, allowed)

        def accept(self, token):
            self.said += tokenizer.token_to_bytes(token, True)
            super().accept(token)

    monkeypatch.setattr(generation, "Sampler", Scripted)
