"""Chat templates by model: the published ones, which are outside files, and short imitations.

Most imitations have ChatML's turns. Each writes calls and reasoning as its model does.
"""

PUBLISHED = {
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3.5": "Qwen3.5-4B",
    "llama": "meta-llama-Llama-3.2-3B-Instruct",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "gemma4": "google-gemma-4-31B-it",
    "lfm": "LFM2.5-Instruct",
    "smollm3": "HuggingFaceTB-SmolLM3-3B",
    "gemma2": "google-gemma-2-2b-it",
    "phi": "microsoft-Phi-3.5-mini-instruct",
}
IN_CASES = {
    "gpt-oss": "openai-gpt-oss-120b",
    "granite": "ibm-granite-granite-3.3-2B-Instruct",
    "nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "translategemma": "google-translategemma-4b-it",
}


def _imitation(call, before="", between="", after="", opening="", start=""):
    """`call` writes the function `f`. `opening` follows the prompt for an answer."""
    content = (
        "(m.content or '').split('</think>')[-1]" if "<think>" in opening else "m.content or ''"
    )
    return (
        start + "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{{{ {content} }}}}"
        f"{{% if m.tool_calls %}}{before}{{% for each in m.tool_calls %}}"
        f"{{% set f = each.function %}}{call}{{{{ '' if loop.last else {between!r} }}}}"
        f"{{% endfor %}}{after}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


_HERMES = (
    "<tool_call>\n{{ {'name': f.name, 'arguments': f.arguments} | tojson }}\n</tool_call>",
    "",
    "\n",
)
_NO_THOUGHT = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else %r }}"
_XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
_GEMMA_VALUE = (
    '{% macro write(x) %}{% if x is string %}<|"|>{{ x }}<|"|>'
    "{% elif x is mapping %}{{ '{' }}{% for key in x %}{{ key }}:{{ write(x[key]) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif x is iterable %}[{% for item in x %}{{ write(item) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
_PYTHON = (
    "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}="
    "{{ value | tojson if value is string or value is mapping else value }}"
    "{{ '' if loop.last else ', ' }}{% endfor %})"
)
_ALTERNATING = (
    "{# [/THINK] #}{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('take turns') }}"
    "{% endif %}{% endfor %}"
)
_NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _refusing(condition):
    """A start that refuses any message `m` for which the condition holds."""
    return (
        f"{{% for m in messages %}}{{% if {condition} %}}{{{{ raise_exception('no') }}}}"
        "{% endif %}{% endfor %}"
    )


_LATE_SYSTEM = _refusing("m.role == 'system' and not loop.first")
_GRANITE = (
    "{% if tools %}<|im_start|>tools\nWrite <|tool_call|> {{ tools | tojson }}<|im_end|>"
    "{% elif thinking and messages[0].role != 'system' %}"
    "Write <think></think> and <response></response>{% endif %}"
)
_TRANSLATING = _refusing("m.content is string") + (
    "{% for m in messages %}{% set part = m.content[0] %}{{ part['source_lang_code'] }} to "
    "{{ part['target_lang_code'] }}: {{ part['text'] }}{% endfor %}"
)
# Like the published one, it writes only a message's first call, has no place for the text beside
# it, quotes results, and needs a description of each tool.
_HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>"
    "{% if messages[0].role in ('system', 'developer') %}"
    "<|start|>developer<|message|>{{ messages[0].content }}<|end|>{% endif %}"
    "{% for each in tools or () %}{{ '// ' + each.function.description }}"
    "{{ each.function.name }}{{ (each.function.parameters or {}) | tojson }}{% endfor %}"
    "{% set last = namespace(name=none) %}"
    "{% for m in messages %}{% set later = messages[loop.index:] %}"
    "{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|start|>{{ 'functions.' + last.name }} to=assistant"
    "<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'assistant' %}"
    "{% set is_open = not (later or add_generation_prompt) %}"
    "{% set finals = later | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
    "{% if 'thinking' in m and (is_open or m.tool_calls and not finals | list) %}"
    "<|start|>assistant<|channel|>analysis{{ '<|message|>' + m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}{% set last.name = none %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if is_open else '<|end|>' }}{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
IMITATIONS = {
    "gpt-oss": _HARMONY,
    "qwen3": _imitation(*_HERMES, opening=_NO_THOUGHT % ""),
    "qwen2.5": _imitation(*_HERMES),
    "qwen3.5": _imitation(
        _XML, between="\n", opening=_NO_THOUGHT % "<think>\n", start=_LATE_SYSTEM
    ),
    "llama": _imitation(
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        start='{# "parameters": dictionary #}' + _refusing("m.tool_calls and m.tool_calls[1:]"),
    ),
    "mistral": _imitation(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", start=_ALTERNATING
    ),
    "gemma4": _imitation(
        "<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>",
        opening="{{ '' if enable_thinking else '<|channel>thought\\n<channel|>' }}",
        start=_GEMMA_VALUE,
    ),
    "lfm": _imitation(_PYTHON, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "smollm3": _NO_TOOLS,
    "gemma2": _refusing("m.role == 'system' or (m.role == 'user') != (loop.index is odd)")
    + _NO_TOOLS,
    "granite": _GRANITE + _NO_TOOLS,
    "nemo": _imitation(
        "{{ f | tojson }}",
        "[TOOL_CALLS][",
        ", ",
        "]",
        start=_LATE_SYSTEM + _refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    ),
    "translategemma": _TRANSLATING,
    "phi": _NO_TOOLS,
}
