import tracemalloc

import jinja2
import pytest

from dunnock.errors import BadModel, InvalidRequest
from dunnock.text.jinja import budget
from dunnock.text.jinja.sandbox import Template

BIG = "{% set s = 'x' * 100000 %}"


def repeated(step, start="'xx'"):
    loop = "{% for i in range(99) %}" + step + "{% endfor %}"
    return "{% set n = namespace(v=" + start + ") %}" + loop + "{{ n.v }}"


@pytest.mark.parametrize(
    "source",
    [
        "{% include 'pyproject.toml' %}",
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ '{0.__class__.__mro__}'.format('') }}",
        "{{ items.append(1) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}",
        "{% for a in [1] recursive %}{{ loop([1, 1]) }}{% endfor %}",
        "{{ 'x' * 10 ** 9 }}",
        "{{ [1] * 10 ** 8 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10 ** 9) }}",
        "{{ 'x'.zfill(10 ** 9) }}",
        "{{ ('\t' * 9999).expandtabs(99999) }}",
        "{{ ('x\n' * 9999) | indent(99999) }}",
        "{{ '%1000000000d' % 1 }}",
        "{{ '%*d' | format(10 ** 9, 1) }}",
        "{{ ('%(a%)' ~ '0' * 99 ~ '1000000000d') % {'a%': 1} }}",
        "{{ '{:1000000000}'.format(1) }}",
        "{{ '{0[{}]:1000000000}'.format({'{}': 1}) }}",
        "{{ '%1000000000d' is odd }}",
        BIG + "{{ s | groupby('a', default=s) }}",
        BIG + "{{ s | max(attribute='0.' * 99999 ~ '0') }}",
        BIG + "{{ range(99999) | select('in', s | list) | list }}",
        "{{ '{0:{{}}}{{{0:{1}}'.format(1, 10 ** 9) }}",
        "{{ '{0:{1}}'.format(1, 10 ** 9) }}",
        "{{ strftime_now('%2000Y' * 99999) }}",
        "{{ [1] | batch(10 ** 8, 0) | list }}",
        "{{ 1 | round(-(10 ** 9)) }}",
        "{{ [[1]] | tojson(indent=10 ** 9) }}",
        BIG + "{{ range(9999) | list | tojson(separators=[s, s]) }}",
        BIG + "{{ s.replace('x', s) }}",
        BIG + "{{ s | replace('', s) }}",
        BIG + "{{ s | replace(old='x', new=s) }}",
        BIG + "{{ s | join(s) }}",
        BIG + "{{ s.join(s | select) }}",
        BIG + "{{ ('{0}' * 9999).format(s) }}",
        BIG + "{{ range(9999) | map('center', 99999) | list }}",
        BIG + "{{ range(9999) | map(attribute='a', default=s) | join }}",
        BIG + "{{ {}.fromkeys(range(9999), s) }}",
        BIG + "{% for i in range(99999) %}{{ s }}{% endfor %}",
        BIG + "{% set t %}{% for i in range(99999) %}{{ s }}{% endfor %}{% endset %}",
        "{% for i in range(99999) %}" + "x" * 9999 + "{% endfor %}",
        repeated("{% set n.v = n.v + n.v %}"),
        repeated("{% set n.v = n.v ~ n.v %}"),
        repeated("{% set n.v = [n.v, n.v] %}"),
        repeated("{% set n.v = (n.v, n.v) %}"),
        repeated("{% set n.v = n.v | tojson %}"),
        repeated("{% set n.v = n.v * n.v %}", start="3"),
        "{% macro f(n) %}{{ f(n-1, varargs, varargs) if n else varargs }}{% endmacro %}{{ f(60) }}",
        "{{ '\\ud800' }}",
    ],
    ids=lambda source: source[-60:],
)
def test_a_hostile_template_is_stopped_in_little_memory(monkeypatch, source):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.2)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest):
            Template(source).render({"items": []})
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("source", ["x" * 100_001, "{{" + "(" * 9999, "{{ 1 | pprint }}"], ids=len)
def test_a_template_that_cannot_be_compiled_is_a_bad_model(source):
    with pytest.raises(BadModel):
        Template(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a, b in {'x': 1, 'y': 2} | dictsort if b %}{{ loop.revindex ~ a ~ b }}{% endfor %}",
        "{% for a in items %}{{ loop.last }}{{ loop.nextitem }}{{ loop.cycle(1, 2) }}{% endfor %}",
        "{{ items[::-1] | map('string') | join(', ') }}{{ '-'.join(items | map('string')) }}",
        "{{ '%s %5.2f' % ('a', 1) }}{{ '{} {x:>3} {{'.format(1, x=2) }}{{ '%s' | format(none) }}",
        "{{ 'a\nb' | indent(2) }}{{ 'aa'.replace('a', 'bb', 1) }}{{ '=' * 3 }}{{ 2 ** 10 - 1 }}",
        "{% set a, b = 1, 2 %}{{ missing ~ a }}{{ missing | default(b) }}{{ items | sum }}",
        "{% macro m(x=[1]) %}{{ x }}{{ caller() }}{% endmacro %}{% call m() %}y{% endcall %}",
        "{% filter upper %}a{{ items | reverse | first }}{% endfilter %}{{ missing is defined }}",
        "{% set t | trim %} a {% endset %}{{ t }}{{ '<' | safe + '<' }}{{ [] | select | list }}",
    ],
)
def test_metering_does_not_change_what_jinja_renders(source):
    variables = {"items": [1, 2, 3]}
    assert Template(source).render(variables) == jinja2.Template(source).render(variables)


def test_limits_grow_with_the_input():
    text = "x " * 3_000_000
    assert Template("{{ '<' + text.strip(' ') | trim + '>' }}").render({"text": text})[-2:] == "x>"


def test_a_template_may_slice_a_long_history_at_every_message():
    messages = [{"content": "Hm. " * 1000} for _ in range(600)]
    source = "{% for m in messages %}{{ messages[loop.index:] | length > 0 }}{% endfor %}"
    assert Template(source).render({"messages": messages}).count("True") == 599
