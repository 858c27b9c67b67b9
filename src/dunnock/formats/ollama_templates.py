"""A chat template in Jinja, from what Ollama keeps beside a GGUF.

Ollama keeps a template in Go's language, or has the format built in. A template that writes one
exchange is translated. Any other format is recognised by its markers.
"""

import json
import re
from collections.abc import Collection

_ACTION = re.compile(r"(?:\s*\{\{-\s|\{\{)\s*(.*?)\s*(?:\s-\}\}\s*|\}\})", re.DOTALL)
_FIELDS = {".System": "turn.system", ".Prompt": "turn.prompt", ".Response": "response"}
_NO_TEMPLATE = re.compile(r"\s*(\{\{\s*\.Prompt\s*\}\})?\s*")  # Ollama's default


def _text(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _turns(opening: str, closing: str, answerer: str = "assistant", start: str = "") -> str:
    """A format in which every role's turn has one frame. `opening` has {} for the role."""
    before, after = map(_text, opening.split("{}"))
    return (
        f"{start}{{% for m in messages %}}{before}"
        f"{{{{ '{answerer}' if m.role == 'assistant' else m.role }}}}{after}"
        f"{{{{ m.content }}}}{_text(closing)}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{_text(opening.format(answerer))}{{% endif %}}"
    )


def _pairs(user: str, answer: str, generation: str = "", system: str = "") -> str:
    """A format with a frame for each role, around {}. One with no system turn drops that message,
    so that it is joined to the first user's.
    """
    frames = {"user": user, "assistant": answer} | ({"system": system} if system else {})
    cases = "".join(
        f"{{% if m.role == '{role}' %}}"
        + "{{ m.content }}".join(map(_text, frame.split("{}")))
        + "{% endif %}"
        for role, frame in frames.items()
    )
    return (
        f"{{% for m in messages %}}{cases}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{_text(generation)}{{% endif %}}"
    )


_GEMMA4 = _turns(
    "<|turn>{}\n",
    "<turn|>\n",
    "model",
    "{% if enable_thinking %}{% set own = messages[:1] if messages[0].role == 'system' else [] %}"
    "{{ '<|turn>system\\n<|think|>\\n' + own | map(attribute='content') | join + '<turn|>\\n' }}"
    "{% set messages = messages[own | length:] %}{% endif %}{# <|channel>thought <channel|> #}",
)
_HARMONY = r"""
{%- macro type(s) -%}
  {%- if s is not mapping %}any
  {%- elif s.enum %}{{ s.enum | map('tojson') | join(' | ') }}
  {%- elif s.anyOf or s.oneOf %}
    {%- for each in s.anyOf or s.oneOf %}{{ ' | ' if loop.index0 }}{{ type(each) }}{% endfor %}
  {%- elif s.type == 'array' %}{{ type(s['items']) }}[]
  {%- elif s.properties is mapping %}{{ '{\n' }}
    {%- for name, each in s.properties.items() %}
      {%- if each.description %}{{ '// ' ~ each.description ~ '\n' }}{% endif %}
      {{- name ~ ('' if name in (s.required or []) else '?') }}: {{ type(each) }},
      {{- ' // default: ' ~ each.default | tojson if each.default is defined }}{{ '\n' }}
    {%- endfor %}}
  {%- else %}
    {{- ([s.type] if s.type is string else s.type or ['any'])
        | join(' | ') | replace('integer', 'number') }}
  {%- endif %}
{%- endmacro -%}
<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: {{ strftime_now('%Y-%m-%d') }}

Reasoning: {{ reasoning_effort or 'medium' }}

# Valid channels: analysis, commentary, final. Channel must be included for every message.
{{- "\nCalls to these tools must go to the commentary channel: 'functions'." if tools }}<|end|>
{%- set has_system = messages[0].role in ('system', 'developer') %}
{%- if has_system or tools %}<|start|>developer<|message|>
  {{- '# Instructions\n\n' ~ messages[0].content ~ '\n\n' if has_system }}
  {%- if tools %}{{ '# Tools\n\n## functions\n\nnamespace functions {\n\n' }}
    {%- for f in tools | map(attribute='function') %}
      {%- set takes = '_: ' ~ type(f.parameters) if f.parameters and f.parameters.properties %}
      {{- '// ' ~ f.description ~ '\ntype ' ~ f.name ~ ' = (' ~ takes ~ ') => any;\n\n' }}
    {%- endfor %}} // namespace functions
  {%- endif %}<|end|>
{%- endif %}
{%- set turn = namespace(name='', answered=0) %}
{%- for m in messages if m.role == 'assistant' and not m.tool_calls %}
  {%- set turn.answered = loop.index %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'tool' %}<|start|>functions.{{ turn.name }} to=assistant
    {{- '' }}<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>
  {%- elif m.role == 'assistant' %}
    {%- set is_open = loop.last and not add_generation_prompt %}
    {%- if m.thinking and (is_open or not turn.answered) %}
      {{- '' }}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
    {%- endif %}
    {%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set turn.name = f.name %}
      {{- '' }}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
      {{- f.arguments | tojson }}<|call|>
    {%- else %}{% set turn.answered = turn.answered - 1 %}
      {{- '' }}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
      {{- '<|return|>' if is_open else '<|end|>' }}
    {%- endif %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
_GEMMA = "<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n"
_LLAMA2_SYSTEM = "<<SYS>>\n{}\n<</SYS>>\n\n"
# Each format, after the markers that tell it. The first that matches wins.
_FORMATS = {
    "<|channel|> <|message|>": _HARMONY,
    "<|turn>": _GEMMA4,
    "<start_of_turn>": _pairs(*_GEMMA, "<start_of_turn>model\n"),
    "<|start_header_id|>": _turns("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
    "<|start_of_role|>": _turns("<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>\n"),
    "<｜User｜>": _pairs(
        "<｜User｜>{}", "<｜Assistant｜>{}<｜end▁of▁sentence｜>", "<｜Assistant｜>", "{}"
    ),
    "<|im_sep|>": _turns("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
    "<|im_start|>": _turns("<|im_start|>{}\n", "<|im_end|>\n"),
    "<|assistant|> <|end|>": _turns("<|{}|>\n", "<|end|>\n"),
    "<|assistant|> </s>": _turns("<|{}|>\n", "</s>\n"),
    "[SYSTEM_PROMPT]": _pairs("[INST]{}[/INST]", "{}</s>", "", "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]"),
    "<<SYS>>": "[INST] " + _pairs("{} [/INST]", " {}</s><s>[INST] ", "", _LLAMA2_SYSTEM),
    "[INST]": _pairs("[INST] {}[/INST]", " {}</s>"),
}


def fitting_template(go_template: str, vocabulary: Collection[str], own: str = "") -> str | None:
    """None if the GGUF's `own` template is the one to use, or if the format cannot be told.

    As in Ollama, its template wins unless the GGUF's can do more.
    """
    has_template = not _NO_TEMPLATE.fullmatch(go_template)
    if has_template and not re.search("tools|think", own) and (source := _translated(go_template)):
        return source
    if own:
        return None
    evidence = go_template if has_template else vocabulary
    for markers, source in _FORMATS.items():
        if all(marker in evidence for marker in markers.split()):
            return source + "{# <think> </think> #}" * ("</think>" in evidence)
    return None


def _translated(go_template: str) -> str | None:
    """Ollama renders such a template for each exchange, and cuts the last one at its response."""
    if ".Response" not in go_template:
        go_template += "{{ .Response }}"
    parts = _ACTION.split(go_template)
    whole, last, depth = _text(parts[0]), None, 0
    for action, text in zip(parts[1::2], parts[2::2], strict=True):
        if last is None and action.endswith(".Response"):
            last = whole + "{% endif %}" * depth
        match action.split():
            case [name] if name in _FIELDS:
                whole += f"{{{{ {_FIELDS[name]} }}}}"
            case ["if", name] if name in _FIELDS:
                whole, depth = f"{whole}{{% if {_FIELDS[name]} %}}", depth + 1
            case ["else"] if depth:
                whole += "{% else %}"
            case ["end"] if depth:
                whole, depth = whole + "{% endif %}", depth - 1
            case _:
                return None
        whole += _text(text)
    if depth or last is None:
        return None
    return (
        "{% set turn = namespace(system='', prompt='') %}{% for m in messages %}"
        "{% if m.role == 'assistant' %}{% set response = m.content %}"
        f"{whole}{{% set turn.system = '' %}}{{% set turn.prompt = '' %}}"
        "{% elif m.role == 'system' %}"
        "{% set turn.system = [turn.system, m.content] | select | join('\\n\\n') %}{% else %}"
        "{% set turn.prompt = [turn.prompt, m.content] | select | join('\\n\\n') %}{% endif %}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{last}{{% endif %}}"
    )
