import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError

import align_mol
from align_mol.data.tokens import Chat


def test_ids_equal_the_chat_templates():
    chat, messages = tiny.chat(), tiny.user("hi")
    whole = chat.tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": "yo"}])["input_ids"]
    assert chat.prompt(messages) + chat.written("yo").ids == whole[:-1]  # less the newline after the turn


def test_a_cut_reply_gets_no_end_of_turn():
    chat = tiny.chat(max_reply_tokens=4)
    assert (chat.written("abc").cut, chat.written("abc").ids[-1]) == (False, chat.end_of_turn)
    assert (chat.written("abcdef").cut, chat.written("abcdef").text) == (True, "abcd")
    assert chat.end_of_turn not in chat.written("abcdef").ids


def test_a_reply_that_spells_a_special_token_stays_text():
    assert tiny.chat().written("a<end>b").ids.count(2) == 1


@given(st.integers(0, 5), st.integers(1, 200))
def test_old_turns_go_first_and_the_system_prompt_and_the_end_stay(old_turns, length):
    chat = tiny.chat(max_prompt_tokens=60)
    history = [*tiny.user("old question"), {"role": "assistant", "content": "old answer"}] * old_turns
    messages = [{"role": "system", "content": "rules"}, *history, *tiny.user("x" * length + "end?")]
    ids, shortened = chat.fit_prompt(messages)
    text = chat.tokenizer.decode(ids)
    assert len(ids) <= 60
    assert text.startswith("<s>s:rules<end>\nu:")
    assert text.endswith("end?<end>\na:")
    assert shortened == (len(tiny.chat(max_prompt_tokens=999).prompt(messages)) > 60)
    assert "old" not in text or text.count("x") == length


def test_a_hint_joins_the_system_prompt():
    chat = tiny.chat()
    ids = chat.prompt([{"role": "system", "content": "rules"}, *tiny.user("q")], "hint")
    assert chat.tokenizer.decode(ids) == "<s>s:rules\n\nhint<end>\nu:q<end>\na:"


def test_a_model_without_a_template_gets_a_plain_one():
    chat = Chat(tiny.tokenizer(None), 100, 10, [])
    assert chat.tokenizer.decode(chat.prompt(tiny.user("q"))) == "<s>User:\nq\n\nAssistant:\n"


def test_thinking_is_off_in_every_stage(config, tmp_path):
    thinks = "{% if enable_thinking is not false %}{{ raise_exception('thinking') }}{% endif %}" + tiny.TEMPLATE
    config["model"] = tiny.save(tmp_path / "thinker", tiny.model(), thinks)
    config["objectives"] = {"a": {"labels": tiny.pairs()}, "b": {"rubric": {"question": "?", "answers": [1, 2]}}}
    config |= {"prompts": tiny.pool(9, candidates=0), "evaluation": {"prompt_sets": {"test": ["x"]}}}
    assert align_mol.check(config)["estimates"]["prompt_tokens"] > 0
    align_mol.run(config)
    _, tokenizer = align_mol.load(config["output_dir"], {"a": 1})
    with pytest.raises(TemplateError, match="thinking"):
        tokenizer.apply_chat_template(tiny.user("x"))
    assert align_mol.generate(config["output_dir"], {"a": 1}, "x", seed=0)
    assert len(list(align_mol.generate_all(config["output_dir"], {"a": 1}, ["x"]))) == 1
