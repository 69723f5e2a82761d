"""Subjects and contexts, and their tokens."""

import pytest
from support import needs_spacy, tiny

from contour_rl.data import syntax
from contour_rl.policy.phrases import tokens_of
from contour_rl.policy.pretrained import locate_anything_tokenizer
from contour_rl.policy.prompt import Prompter
from contour_rl.scripts.cli import main


@needs_spacy
@pytest.mark.parametrize(
    ("expression", "subject", "context", "object_"),
    [
        ("left guy", "guy", "", ""),
        ("guy on left", "guy", "on left", "left"),
        ("woman blue jeans", "woman", "", ""),
        ("a zebra standing in a field", "zebra", "standing in a field", "field"),
        ("The Man is holding a cup of tea", "Man", "is holding a cup", "cup"),
        ("tennis player", "player", "", ""),
        ("chair between two chairs", "chair", "between two chairs", ""),
        ("things left of the red one", "things", "left of the red one", "one"),
        ("largest", "largest", "", ""),
    ],
)
def test_fragments_and_sentences(expression, subject, context, object_):
    (found,) = syntax.parse([expression])
    assert found.words(expression) == {"subject": subject, "context": context, "object": object_}


def assert_subjects_line_up(prompter, expressions):
    for expression, parse in zip(expressions, syntax.parse(expressions), strict=True):
        branch, subject = prompter.branch(expression), parse.words(expression)["subject"]
        ids = [branch.ids[branch.expression[index]] for index in tokens_of(branch, parse.subject)]
        spelled = prompter.tokenizer.decode(ids).strip()
        assert subject
        assert subject in spelled, expression
        assert " " not in spelled, expression


@needs_spacy
def test_any_text_has_a_subject_with_tokens():
    odd = [
        "the",
        "?",
        "2",
        "левая чашка",
        "猫",
        "🙂 cup",
        "<box> man</box>",
        "a. b. c.",
        "on",
        "man's",
        "x" * 1000,
        "'s",
        "-",
    ]
    assert_subjects_line_up(tiny().vlim.prompter, odd)


@needs_spacy
def test_every_real_expression_has_a_subject_that_lines_up_with_qwens_tokens(real_data):
    lines = [line for path in (real_data / "expressions").iterdir() for line in path.read_text().splitlines()]
    assert len(lines) == 26_488
    prompter = Prompter(locate_anything_tokenizer(real_data / "locateanything-3b"))
    assert_subjects_line_up(prompter, [" ".join(line.split()) for line in lines])


@needs_spacy
def test_an_expression_is_parsed_once_and_a_plural_is_the_same_word():
    first, second, again = syntax.parse(["all stars", "the red star", "all stars"])
    assert first is again is syntax.parse(["all stars"])[0]
    assert first.lemma == second.lemma == "star"


@needs_spacy
def test_a_missing_model_is_refused_with_the_command_that_gets_it(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(syntax, "MODEL", "en_absent")
    assert main(["sft", "tiny", "head=ssvg", f"out={tmp_path}/run"]) == 1
    assert "python -m spacy download en_absent" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
