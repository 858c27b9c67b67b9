"""What a constraint may cost. Each of the large inputs once took gigabytes or ended the process."""

import errno
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from dunnock import SamplingParams, Tokenizer
from dunnock.errors import InvalidRequest, QueueFull, SamplingError
from dunnock.sampling import grammar_cache, matcher, trial
from dunnock.sampling.complexity import Complexity
from dunnock.sampling.grammar_cache import GrammarCache
from dunnock.sampling.grammars import grammar_of
from dunnock.stopping import Stopped, is_stopping
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tools.gemma import GEMMA
from dunnock.text.tools.in_json import HERMES
from dunnock.text.tools.in_python import LFM
from dunnock.text.tools.offers import read_tools
from dunnock.text.tools.qwen_xml import QWEN_XML
from tests.sampling.test_constraints import PATTERNS, SCHEMAS, Home, record
from tests.text.vocabularies import byte_level, write_folder

ROW = "a{0,1}" * 2000
COPIES = {"allOf": [record(a={"const": list(range(8000))}), {"anyOf": [{"type": "object"}] * 8000}]}


def chain(length, link, last):
    links = "".join(f"T{n}: {link.replace('T', f'T{n + 1}')}\n" for n in range(length))
    return f"start: /[xy]/ T0\n{links}T{length}: {last}"


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer.load(write_folder(tmp_path, byte_level()))


def compiled(tokenizer, **constraint):
    grammar = grammar_of(SamplingParams(**constraint), ReplyFormat(), tokenizer)
    return matcher.compile_grammar(grammar, tokenizer)


def complexity(tokenizer, **constraint):
    return Complexity(grammar_of(SamplingParams(**constraint), ReplyFormat(), tokenizer).text)


def write(tokenizer, state, text):
    """Advance by the characters of `text`, and return the text that the last one forces."""
    for character in text:
        [token] = tokenizer.encode(character, add_special=False)
        assert state.allowed()[token]
        forced = state.accept(token)
    return tokenizer.decode(forced)


REFUSED = {
    "counted": ({"regex": "a{0,1}" * 43_000}, "optional parts"),
    "empty option": ({"regex": "[xy]" + "(a|)" * 2000}, "optional parts"),
    "between anchors": ({"regex": "a?(?i)()" * 2000}, "optional parts"),
    "verbose": ({"regex": "(?x)" + "a? # b\n" * 2000}, "optional"),
    "nested class": ({"regex": "[[a]b]?" * 2000}, "optional"),
    "verbose options": ({"regex": "(?x)" + "(a|)" * 2000}, "optional"),
    "many rows": ({"regex": "|".join(f"{c}?a?" * 500 for c in "bcdefghijklm")}, "too complex"),
    "gbnf": ({"grammar": "root ::= " + '"a"{0,1} ' * 2000}, "optional parts"),
    "doubling": ({"grammar": chain(16, "T T", '["a"]')}, "optional parts"),
    "nesting": ({"grammar": chain(9000, 'T "b"|"c"', '"a"')}, "too complex"),
    "nested lark": ({"grammar": f"start: %lark {{\nstart: /{ROW}/\n}}"}, "optional parts"),
    "ignored": ({"grammar": f'start: "a"\n%ignore /{ROW}/'}, "optional parts"),
    "inline schema": ({"grammar": f"start: %json {json.dumps({'pattern': ROW})}"}, "optional"),
    "parameter": ({"grammar": 'start: a::0\na::_ : a::incr(_) "a" | "b"'}, "parameter"),
    "pattern": ({"json_schema": record(a={"pattern": ROW})}, "optional parts"),
    "key pattern": ({"json_schema": {"patternProperties": {ROW: True}}}, "optional parts"),
}


@pytest.mark.parametrize(("constraint", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_costly_constraint_is_refused_before_llguidance_sees_it(tokenizer, constraint, cause):
    with pytest.raises(ValueError, match=cause):
        complexity(tokenizer, **constraint)
    with pytest.raises(InvalidRequest, match=cause) as caught:
        compiled(tokenizer, **constraint)
    assert [caught.value.param] == list(constraint)


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "x((a{1000}){1000}){1000}"},
        {"grammar": 'root ::= [xy] (("a"{1000}){1000}){1000}'},
        {"grammar": "start: /[xy]/ r\nr: T r\nT: /a{20000}/"},
        {"grammar": "start: /[xy]/ r{400}\nr: T{400}\nT: /a*b/ & ~/a{0,2000}b/"},
        {"choices": ["x" + "a" * 100_000, "y"]},
        {"grammar": 'start: /[xy]/ /a+/ "a"'},
        {"grammar": 'start: "x" /a+/ "a"'},
        {"grammar": 'root ::= [xy] more\nmore ::= "a" more'},
    ],
)
def test_very_long_forced_text_is_masked_token_by_token(tokenizer, constraint):
    state = compiled(tokenizer, **constraint).copy()
    assert write(tokenizer, state, "xaa") == ""
    assert {tokenizer.decode([token])[0] for token in state.allowed().nonzero()[0]} == {"a"}


@pytest.mark.parametrize("form", [GEMMA, HERMES, LFM, QWEN_XML])
def test_a_tools_parameters_are_checked_in_every_format(tokenizer, form):
    def compile_tool(parameter):
        tools = read_tools([{"name": "f", "parameters": record(x=parameter), "strict": True}])
        reply = ReplyFormat(calls=form, tools=tools, must_call=True)
        matcher.compile_grammar(grammar_of(SamplingParams(), reply, tokenizer), tokenizer)

    with pytest.raises(InvalidRequest, match=r"tools cannot be enforced.*optional parts"):
        compile_tool({"type": "string", "pattern": ROW})
    if form in (GEMMA, QWEN_XML):  # these write an enum as a rule
        with pytest.raises(InvalidRequest, match="over 16384 alternatives"):
            compile_tool({"type": "string", "enum": list(map(str, range(17_000)))})


def test_long_forced_text_still_comes_at_once(tokenizer):
    state = compiled(tokenizer, regex="[xy]0{5000}[xy]").copy()
    assert write(tokenizer, state, "x") == "0" * 5000


@pytest.mark.heavy
def test_scouting_follows_forced_text_a_token_at_a_time(shared_data):
    tokenizer = Tokenizer.load(shared_data / "vocab" / "gpt-2.gguf")
    text = " the quick brown fox" * 100 + "."
    state = compiled(tokenizer, grammar=f'start: /[xy]/ "{text}" /[01]/').copy()
    assert len(write(tokenizer, state, "x")) >= len(text) - 1


def test_an_answer_fails_if_its_schema_forces_too_much(tokenizer):
    many = {"type": "array", "items": {"const": "0" * 100}, "minItems": 1000}
    state = compiled(tokenizer, json_schema={"anyOf": [many, {"type": "null"}]}).copy()
    with pytest.raises(SamplingError, match="forces over 65536 bytes"):
        write(tokenizer, state, "[")


def test_ordinary_constraints_start_no_process(tokenizer):
    plain = [each for each in SCHEMAS if "allOf" not in each]
    constraints = [{"json_schema": each} for each in (*plain, list[Home])]
    constraints += [constraint for constraint, _ in PATTERNS]
    constraints += [
        {"choices": [f"option {number}" for number in range(10_000)]},
        {"regex": "(?x)" + "|".join(f"w{number}" for number in range(1500))},
        {"regex": r"(?i)[\w.+-]+@[\w-]+(\.[a-z]{2,})+"},
        {"grammar": 'start: p::0\np::_ : "" | a p::set_bit(0) %if bit_clear(0)\na: "a"'},
    ]
    for constraint in constraints:
        found = complexity(tokenizer, **constraint)
        assert not found.needs_trial, constraint
        assert found.bounds_forced_text or "grammar" in constraint or "(?x)" in str(constraint)


def test_scouting_for_forced_text_changes_no_token(tokenizer):
    """With a rule around it, a schema is scouted. Alone, llguidance forces its text itself."""
    for seed, schema in enumerate(SCHEMAS):
        alone = grammar_of(SamplingParams(json_schema=schema), ReplyFormat(), tokenizer)
        alone = alone.simpler()._replace(loss="") if alone.simpler else alone
        inline = json.dumps(json.loads(alone.text)["grammars"][0]["json_schema"])
        first = matcher.compile_grammar(alone, tokenizer).copy()
        second = compiled(tokenizer, grammar=f"start: %json {inline}").copy()
        chance = np.random.default_rng(seed)
        while not first.is_complete:
            mask = first.allowed()
            assert (mask == second.allowed()).all()
            token = int(chance.choice(mask.nonzero()[0]))
            assert first.accept(token) == second.accept(token)
        assert second.is_complete


@pytest.mark.heavy
@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": COPIES},
        {"grammar": f"start: <|im_end|> %json {json.dumps(COPIES)}"},
        {"regex": r"\w" * 130_000},
        {"regex": "(?i)" + r"[\x00-\x{10ffff}]" * 10_000},
    ],
)
def test_compiling_that_runs_away_ends_only_a_child_process(tokenizer, constraint):
    with pytest.raises(InvalidRequest, match=r"takes over 4 s or 512 MiB|too big"):
        compiled(tokenizer, **constraint)


def test_a_trial_ends_when_nobody_wants_the_grammar(tokenizer, monkeypatch):
    children, start = [], subprocess.Popen

    def noted(*arguments, **options):
        children.append(start(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(trial.subprocess, "Popen", noted)
    previous = is_stopping.set(lambda: bool(children))
    try:
        with pytest.raises(Stopped):
            compiled(tokenizer, json_schema=SCHEMAS[7])
    finally:
        is_stopping.reset(previous)
    assert children[0].returncode not in (None, 0)
    assert write(tokenizer, compiled(tokenizer, json_schema=SCHEMAS[7]).copy(), "{") != ""


@pytest.mark.parametrize(
    ("name", "value"), [("executable", "no-such-python"), ("executable", "app"), ("frozen", True)]
)
def test_without_an_interpreter_for_trials_a_grammar_still_compiles(
    tokenizer, monkeypatch, caplog, name, value
):
    monkeypatch.setattr(sys, name, value, raising=False)
    if value != "no-such-python":
        monkeypatch.setattr(trial.subprocess, "Popen", lambda *_, **__: pytest.fail("started"))
    assert compiled(tokenizer, json_schema=SCHEMAS[7]).copy().allowed().any()
    assert "could not run a trial" in caplog.text


def test_a_shortage_of_descriptors_does_not_skip_the_trial(tokenizer, monkeypatch):
    def short(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patched:
        patched.setattr(trial.subprocess, "Popen", short)
        with pytest.raises(QueueFull, match="Too many open files"):
            compiled(tokenizer, json_schema=SCHEMAS[7])
    assert compiled(tokenizer, json_schema=SCHEMAS[7]).copy().allowed().any()


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the child's memory")
def test_a_trial_fails_although_the_parent_ignores_sigchld():
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert not trial.survives_trial(json.dumps({"grammars": [{"json_schema": COPIES}]}), int)
    finally:
        signal.signal(signal.SIGCHLD, previous)


def test_threads_that_want_one_grammar_compile_it_once():
    cache, made, arrived = GrammarCache(lambda entry: 1), count(), threading.Semaphore(0)

    def compile_slowly():
        assert all(arrived.acquire(timeout=10) for _ in range(4))
        return next(made)

    def want(_):
        arrived.release()
        return cache.get("grammar", compile_slowly)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(want, range(4))) == [0] * 4


def test_the_cache_drops_the_least_recently_used_to_stay_within_its_bytes():
    third = grammar_cache.MAX_BYTES // 3
    cache = GrammarCache(lambda entry: entry[0])
    entries = {name: cache.get(name, lambda: [third]) for name in "abcad"}
    assert cache.get("too large", lambda: [4 * third]) is not cache.get("too large", lambda: [0])
    assert [cache.get(name, lambda: [0]) is entries[name] for name in "abcd"] == [1, 0, 1, 1]


@pytest.mark.heavy
def test_a_grammar_whose_lexer_has_grown_large_is_compiled_afresh(tokenizer):
    first = compiled(tokenizer, regex="[ab]{0,200000}")
    state = first.copy()
    write(tokenizer, state, "ab" * 50)
    assert compiled(tokenizer, regex="[ab]{0,200000}") is first
    [token] = tokenizer.encode("a", add_special=False)
    for _ in range(1900):
        for _ in range(100):
            state.accept(token)
        state.allowed()
        if compiled(tokenizer, regex="[ab]{0,200000}") is not first:
            return
    pytest.fail("it stayed in the cache")


def test_a_failure_in_mid_answer_does_not_reach_other_answers(tokenizer):
    regex = "x[0-9]{3}|yz" + "a?" * 1000
    shared = compiled(tokenizer, regex=regex)
    under_way = shared.copy()
    write(tokenizer, under_way, "x1")
    with pytest.raises(SamplingError, match="too complex"):
        write(tokenizer, shared.copy(), "yaaaa")
    queued, later = shared.copy(), compiled(tokenizer, regex=regex).copy()
    for state, text in [(under_way, "23"), (queued, "x123"), (later, "x123")]:
        write(tokenizer, state, text)
        assert state.is_complete


@pytest.mark.parametrize(("seconds", "fails"), [(0.04, False), (0.05, True)])
def test_an_answer_fails_if_matching_stays_slow(tokenizer, monkeypatch, seconds, fails):
    state = compiled(tokenizer, regex="[ab]*").copy()
    ticks = count(step=seconds)  # a token takes three operations of one tick each
    monkeypatch.setattr(matcher.time, "thread_time", lambda: next(ticks))
    if fails:
        with pytest.raises(SamplingError, match=r"over 0\.125 s a token"):
            write(tokenizer, state, "ab" * 20)
    else:
        assert write(tokenizer, state, "ab" * 20) == ""
