"""The grammar for an answer in harmony, the format of gpt-oss."""

from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tools.lark import Rules

_TEXT = "/(?s:.*)/"  # no pattern matches a special token


def harmony_rule(rules: Rules, reply: ReplyFormat, constraint: str) -> str:
    """Free reasoning, and then a final message that follows any `constraint`, or else one call."""
    assert reply.harmony
    text, is_free = rules.text, not (constraint or reply.must_call)
    channel, message = text("<|channel|>"), text("<|message|>")
    to_next = text("<|end|><|start|>assistant")
    kind = rules.rule(f'(" json" | " "? {text("<|constrain|>json")})?')
    endings = (
        [] if reply.must_call else [f'{channel} "final" {kind} {message} {constraint or _TEXT}']
    )
    if reply.tools:
        # The recipient may come before the channel or after it.
        tools_channel = rules.rule(f'{channel} ("commentary" | "analysis")')
        for name, tool in reply.tools.items():
            recipient = text(f" to=functions.{name}")
            header = f"({tools_channel} {recipient} | {recipient} {tools_channel}) {kind} {message}"
            endings.append(f"{header} {rules.json(tool.enforced)}")
    # A call may start on the analysis channel. If reasoning could not, it would turn into a call.
    may_call = bool(reply.tools) and not reply.must_call
    asides = [f'{channel} "analysis" {message} {_TEXT}'] * (reply.harmony.may_think or may_call)
    if is_free:
        asides.append(preamble := f'{channel} "commentary" {message} {_TEXT}')
        endings.append(preamble)
    ending = rules.rule(" | ".join(endings))
    # A model that may not answer as it wants would otherwise start to reason again and again.
    repeats = "*" if is_free or may_call else "?"
    rest = f"(({' | '.join(asides)}) {to_next}){repeats} {ending}" if asides else ending
    match reply.harmony.place:
        case "between":
            return f"{text('<|start|>assistant')} {rest}"
        case "analysis":
            return f"{_TEXT} {to_next} {rest if is_free or may_call else ending}"
        case "final" if is_free:
            return f"{_TEXT} ({to_next} {rest})?"
        case "final":
            return f"{to_next} {ending}" if reply.must_call else constraint
    return rest
