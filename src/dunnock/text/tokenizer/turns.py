"""How a chat template ends the assistant's turn."""

from collections.abc import Collection, Mapping

from dunnock.errors import DunnockError
from dunnock.text.tokenizer.vocabulary import HARMONY_ENDS, TURN_ENDS

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def is_harmony(source: str) -> bool:
    return "<|channel|>" in source and "<|message|>" in source


def turn_ends(source: str, markers: Collection[str], roles: Mapping[str, str]) -> list[str]:
    """Those of the special tokens `markers` with which the template `source` ends an answer."""
    known = HARMONY_ENDS if is_harmony(source) else [each for each in TURN_ENDS if each in source]
    if known:
        return [marker for marker in known if marker in markers]
    # Only a template of an unknown kind costs the import of Jinja and a trial run.
    from dunnock.text.jinja.sandbox import Template

    answer = "dunnock"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]
    try:
        text = Template(source).render({**roles, "messages": messages, "tools": None})
    except DunnockError:
        return []  # a broken template must not stop raw completion
    _, found, tail = text.rpartition(answer)
    matches = [marker for marker in markers if found and tail.lstrip().startswith(marker)]
    return sorted(matches, key=len)[-1:]
