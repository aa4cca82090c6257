"""Only the answer is graded, whatever marks the model puts around its reasoning."""

import pytest

from onsave.evaluate.client.reasoning import Reasoning
from tests.support.clients import byte_tokenizer, client_for, graded

QUESTION = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("q", " 5 ", " 5 "),
        ("q", "<think>4</think>\n5", "5"),
        ("q", "<think>3</think>4</think>5", "5"),
        ("q <think>\n", "4</think>5", "5"),
        ("q <think>\n", "4", ""),
        ("q", "\n<think>4", ""),
        ("q <think>\n\n</think>\n", "5", "5"),
        ("q", "<think>4 Q:</think>5 Q: 6", "5 "),
        ("q", "<think>4</think> 5 Q: <think>6</think> 7", "5 "),
        ("q", "5 Q: <think>6</think> 7", "5 "),
        ("q", "4</think>5", "5"),
        ("q", "Let me see.\n<think>maybe 7", ""),
        ("q", "Well. <think>4 Q:</think>5", "5"),
        ("q", "5 Q: <think>6", "5 "),
    ],
)
def test_only_the_text_after_the_reasoning_is_graded(prompt, text, expected):
    assert Reasoning().answer(prompt, text, ["Q:", ""]).graded == expected


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|channel>", "<channel|>"),
    ],
)
def test_marks_that_are_special_tokens(start, end):
    tokenizer = byte_tokenizer([start, end])
    assert graded(client_for(f"{start}4\n{end}5<|user|>\n6", tokenizer)[0], "q", stop=["\n"]) == "5"
    assert graded(client_for(f"{start}4", tokenizer)[0], "q") == ""
    assert graded(client_for("5", tokenizer)[0], "q") == "5"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>analysis<|message|>4<|end|><|start|>assistant<|channel|>final<|message|>5", "5"),
        ("<|channel|>final<|message|>5", "5"),
        ("<|channel|>analysis<|message|>4", ""),
        ("<|channel|>analysis<|message|>4<|end|><|start|>assistant<|channel|>commentary<|message|>4", ""),
    ],
)
def test_only_the_final_channel_is_graded(text, expected):
    tokenizer = byte_tokenizer(["<|channel|>", "<|message|>", "<|end|>", "<|start|>"])
    token = tokenizer.convert_tokens_to_ids("<|message|>")
    for end in (None, "<|message|>", token, str(token)):
        assert graded(client_for(text, tokenizer, think_end=end)[0], "q") == expected


@pytest.mark.parametrize(
    ("turn", "opening", "start", "unclosed"),
    [
        ("<a>{{ m.reasoning_content }}<b>{{ m.content }}", "", "<a>", ""),
        ("{% if m.thinking %}<a>{{ m.thinking }}<b>{% endif %}{{ m.content }}", "<a>", "", ""),
        ("{% if m.thinking %}{{ m.thinking }}<b>{% endif %}{{ m.content }}", "", "", "4"),  # it may be the answer
        (
            "{% for p in m.content %}{{ '<a>' + p.thinking + '<b>' if p.thinking else p.text }}{% endfor %}",
            "",
            "<a>",
            "",
        ),
    ],
)
def test_marks_that_only_the_template_shows(turn, opening, start, unclosed):
    template = "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'user' %}{{ m.content }}{% else %}" + turn
    template += "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
    for text, expected in {f"{start}4<b>5": "5", f"{start}4": unclosed}.items():
        client, _ = client_for(text, byte_tokenizer(["<a>", "<b>"], template))
        assert graded(client, client.render(QUESTION)) == expected


def test_a_model_without_marks_keeps_its_whole_answer():
    client, _ = client_for(text := "[THINK]4[/THINK] <b>5</b> '}, {'type': 'text', 'text': '")
    assert graded(client, client.render(QUESTION)) == text


def test_the_users_own_end_is_text_or_a_token():
    tokenizer = byte_tokenizer(["<sep>"])
    for end in ("<sep>", token := tokenizer.convert_tokens_to_ids("<sep>"), str(token)):
        assert graded(client_for("4<sep> 5", tokenizer, think_end=end)[0], "q") == "5"
    assert graded(client_for("3\n4 So: 5\n6", think_end="So:")[0], "q", stop=["\n"]) == "5"
    assert graded(client_for("<think>4", think_end="</think>")[0], "q") == ""


def test_a_stop_string_before_the_reasoning_does_not_end_the_answer():
    client, _ = client_for("\n[THINK]4[/THINK]5\n6", byte_tokenizer(["[THINK]", "[/THINK]"]))
    assert graded(client, "q", stop=["\n"]) == "5"


def test_reasoning_after_other_words_is_continued_past_a_stop_string():
    assert graded(client_for("Well. <think>4\n</think>5\n6")[0], "q", stop=["\n"]) == "5"
