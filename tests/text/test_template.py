"""A template is another's program: it is stopped when it runs away, and tried before it replaces the model's."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from htserve.errors import UserError
from htserve.text import template as module
from htserve.text.template import Template
from htserve.text.template_file import read_template
from tests.builders.writer import TEMPLATE

TURNS = [{"role": "user", "content": "Hi"}] * 60
LOOPS = "{% for a in messages %}" * 8 + "{% endfor %}" * 8
RUNAWAYS = [
    LOOPS,
    "{% for a in messages recursive %}{% if loop.depth < 9 %}{{ loop(messages) }}{% endif %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(messages | length) }}",
]


@pytest.mark.parametrize("source", RUNAWAYS)
def test_a_template_that_runs_away_on_a_long_chat_is_stopped(monkeypatch, source):
    template = Template(source + "done", {})
    assert template.render(TURNS[:1]) == "done"
    monkeypatch.setattr(module, "MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(UserError, match=r"not finished within 0\.05 seconds"):
        template.render(TURNS)


def test_a_template_that_writes_without_end_is_stopped():
    template = Template(LOOPS.replace("{% endfor %}", "{{ a.content }}{% endfor %}", 1), {})
    with pytest.raises(UserError, match="writes more than 67,108,864 characters"):
        template.render([{"role": "user", "content": "a" * 100_000}] * 60)


@pytest.mark.parametrize(
    "expression", ["'x' * 10**7", "10**7 * [0]", "(0,) * 10**7", "2**(10**7) > 0", "3**400000 * 3**400000 > 0"]
)
def test_one_huge_operation_is_refused_before_it_starts(expression):
    template = Template(f"{{% set huge = {expression} %}}", {})
    with pytest.raises(UserError, match="over 1,048,576 characters, items or bits"):
        template.render(TURNS)


def test_ordinary_products_and_powers_work():
    source = "{{ '-' * 3 }} {{ 2 * [0] }} {{ 'x' * -1 }}{{ 6 * 7 }} {{ 2**10 }} {{ 2**-1 }} {{ 1.5 * 2 }}"
    assert Template(source, {}).render(TURNS) == "--- [0, 0] 42 1024 0.5 3.0"


def test_slow_renders_take_turns(monkeypatch):
    monkeypatch.setattr(module, "QUICK_SECONDS", 0)
    template, seen = Template("{% for _ in messages %}{{ note(name) }}{% endfor %}", {}), []

    def note(name):
        seen.append(name)
        time.sleep(0.001)  # lets the other thread run

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: template.render(TURNS, None, {"note": note, "name": name}), "ab"))
    assert "".join(seen) in ("a" * 60 + "b" * 60, "b" * 60 + "a" * 60)


def test_closing_ends_a_render():
    template = Template(LOOPS, {})
    with ThreadPoolExecutor(1) as pool:
        rendering = pool.submit(template.render, TURNS)
        template.close()
    assert "shutting down" in str(rendering.exception())


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("User: {prompt}\nAssistant:", "never shows the user's text"),
        ("User: {{ prompt }}\nAssistant:", "never shows the user's text"),
        ("chatml\n", "never shows the user's text"),
        ("", "never shows the user's text"),
        ("{{ prompt.strip() }}", "'prompt' is undefined"),
        (json.dumps({"chat_template": TEMPLATE}), "is JSON"),
        (json.dumps(TEMPLATE), "is JSON"),
        ("User:\n\n{{ .Prompt }}", "line 3: unexpected '.'"),
        ("\n{{ messages | shout }}", "line 2: No filter named 'shout'"),
    ],
)
def test_a_file_that_is_no_chat_template_is_refused(tmp_path, source, words):
    (tmp_path / "template").write_text(source)
    with pytest.raises(UserError, match=words):
        read_template(tmp_path / "template")


@pytest.mark.parametrize("demand", ["true", "tools", "messages[0].role == 'system'"])
def test_a_template_may_insist_on_tools_or_a_system_message(tmp_path, demand):
    source = f"{{% if not {demand} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}{TEMPLATE}"
    (tmp_path / "template").write_text(source, encoding="utf-8-sig")
    assert read_template(tmp_path / "template") == source
