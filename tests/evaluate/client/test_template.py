"""A chat becomes a prompt that has all its messages, and that does not follow the clock."""

from datetime import datetime

import pytest

from onsave.base.errors import OnsaveError
from onsave.evaluate.client.template import ChatTemplate
from tests.support.clients import byte_tokenizer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def template_of(each_message, **arguments):
    source = "{% for m in messages %}" + each_message + "|{% endfor %}"
    return ChatTemplate(byte_tokenizer(template=source), arguments)


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        ("{{ m.content }}", "Be brief.|Why?|"),
        ("{{ raise_exception('no') if m.role == 'system' else m.content }}", "Be brief.\n\nWhy?|"),
        ("{% if m.role != 'system' %}{{ m.content }}{% endif %}", "Be brief.\n\nWhy?|"),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}", "Be brief.|Why?|"),
        ("{{ m.content | upper }}", "BE BRIEF.|WHY?|"),
    ],
)
def test_the_system_prompt_reaches_the_model(source, prompt):
    template = template_of(source)
    assert template.render(CHAT) == prompt
    assert template.apply(template.chat_of(prompt), True) == prompt


@pytest.mark.parametrize("source", ["{{ m.content if loop.last }}", "{{ raise_exception('no') if loop.index0 }}"])
def test_a_template_that_loses_the_examples_is_refused(source):
    chat = [CHAT[1], {"role": "assistant", "content": "So."}, CHAT[1]]
    with pytest.raises(OnsaveError, match="Set chat_template: false or num_fewshot: 0"):
        template_of(source).render(chat)


@pytest.mark.parametrize("form", ["%d %b %Y", "%Y-%m-%d %H:%M:%S", "%A, %B %-d (100%%d)"])
def test_the_date_is_fixed_and_no_server_fills_it_in(form):
    template = template_of("{{ strftime_now('" + form + "') }} {{ m.content }}")
    assert (prompt := template.render(CHAT[1:])) == f"{datetime(2024, 7, 26):{form}} Why?|"
    assert template.chat_of(prompt) is None


def test_the_entrys_arguments_reach_the_template():
    template = template_of("{{ m.content }}{{ ' /no_think' if enable_thinking is false }}", enable_thinking=False)
    assert (prompt := template.render(CHAT[1:])) == "Why? /no_think|"
    assert template.chat_of(prompt) is None
