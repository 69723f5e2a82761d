"""What an expression is about and what it relates that to, from spaCy's dependency parse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from contour_rl.data.errors import UserError

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc, Token

MODEL = "en_core_web_sm"
REMEMBERED = 600_000
"""Parses. The four benchmarks have 530,000 training expressions."""
DETERMINERS = {"the", "a", "an", "all", "both", "every", "each", "this", "that", "these", "those", "it", "there"}
PLACES = {
    *("left", "right", "top", "bottom", "middle", "center", "centre", "front", "back", "rear", "side", "corner"),
    *("far", "near", "next", "upper", "lower", "mid", "most", "leftmost", "rightmost", "closest", "nearest"),
    *("farthest", "furthest", "foreground", "background", "row", "second", "first", "third", "half"),
}
COLOURS = {"white", "black", "red", "blue", "green", "yellow", "pink", "purple", "brown", "gray", "grey", "cyan"}
"""The parser often takes these two kinds of word for nouns. They are a subject only where there is no other."""

Span = tuple[int, int]
"""Characters of the expression, with the space before them: that may be a token of its own."""
NOTHING: Span = (0, 0)


@dataclass(frozen=True, slots=True)
class Parse:
    subject: Span
    context: Span
    """The relation and the object. It may be empty."""
    object: Span
    """Empty too where it is the subject's own word."""
    lemma: str
    """Of the subject."""

    def words(self, expression: str) -> dict[str, str]:
        return {part: expression[slice(*getattr(self, part))].strip() for part in ("subject", "context", "object")}


_known: dict[str, Parse] = {}


def parse(expressions: Sequence[str]) -> list[Parse]:
    """Those that have not been seen go through spaCy as one batch."""
    found = {text: _known.get(text) for text in expressions}
    if new := [text for text, known in found.items() if known is None]:
        # Most expressions are fragments, in which `left guy` reads as a command unless it has an article.
        texts = [("" if text.split()[0].lower() in DETERMINERS else "the ") + text for text in new]
        for text, doc in zip(new, _pipeline().pipe(texts), strict=True):
            found[text] = own = _read(doc, len(doc.text) - len(text))
            if len(_known) < REMEMBERED:
                _known[text] = own
    return [known for text in expressions if (known := found[text])]


def require_parser() -> None:
    """Quick, as it imports nothing."""
    if not find_spec("spacy"):
        raise UserError(f"the SSVG head needs spaCy: pip install spacy, then python -m spacy download {MODEL}")
    if not find_spec(MODEL):
        raise UserError(f"the SSVG head needs spaCy's English model: python -m spacy download {MODEL}")


@cache
def _pipeline() -> Language:
    require_parser()
    import spacy

    return spacy.load(MODEL, exclude=["ner"])


def _read(doc: Doc, added: int) -> Parse:
    def span(first: Token, last: Token) -> Span:
        space = first.idx > added and bool(first.nbor(-1).whitespace_)
        return first.idx - added - space, last.idx + len(last) - added

    subject = _subject([token for token in doc if token.idx >= added])
    after = doc[subject.i + 1 :]
    object_ = next((token for token in after if token.dep_ in ("dobj", "pobj")), None)
    if not object_ and len(after) > 1 and after[-2].pos_ == "ADP":  # As in `guy on left`.
        object_ = after[-1]
    if object_ and object_ != after[-1] and object_.nbor().lower_ == "one":  # As in `left of the purple one`.
        object_ = object_.nbor()
    end = object_ or next((token for token in after if token.pos_ in ("VERB", "ADP")), None)
    lemma = subject.lemma_.lower()
    return Parse(
        subject=span(subject, subject),
        context=span(after[0], end) if end else NOTHING,
        object=span(object_, object_) if object_ and object_.lemma_.lower() != lemma else NOTHING,
        lemma=lemma,
    )


def _subject(tokens: list[Token]) -> Token:
    """The root, or its nominal subject. Fragments mislead the parser, so that must close the first noun phrase."""
    root = next((token for token in tokens if token.dep_ == "ROOT"), tokens[-1])
    head = next((child for child in root.lefts if child.dep_.startswith("nsubj") and child in tokens), root)
    opening = _opening(tokens)
    nouns = [token for token in opening if _names_a_thing(token)]
    for noun, following in zip(nouns, [*nouns[1:], None], strict=False):
        owns = following and noun.nbor().tag_ in ("POS", "HYPH")
        if not following or (noun.nbor() != following and not owns and (noun == head or _is_a_break(noun.nbor()))):
            return noun
    plain = [token for token in opening if token.lower_ not in PLACES | COLOURS | DETERMINERS and token.is_alpha]
    return plain[-1] if plain else head if head in opening else opening[-1]


def _opening(tokens: list[Token]) -> list[Token]:
    """Up to the first preposition, clause or conjunction that follows a word for a thing."""
    for index, token in enumerate(tokens):
        joins = token.pos_ in ("ADP", "AUX", "CCONJ", "SCONJ") or token.tag_ in ("WP", "WDT", "TO", ",", ".")
        acts = token.tag_ == "VBG" or (len(token) > len("string") and token.lower_.endswith("ing"))
        if (joins or acts) and any(map(_names_a_thing, tokens[:index])) and tokens[index - 1].tag_ != "HYPH":
            return tokens[:index]
        if token.pos_ == "ADP" and index and tokens[index - 1].lower_ not in PLACES | DETERMINERS:
            return tokens[:index]
    return tokens


def _names_a_thing(token: Token) -> bool:
    noun = token.pos_ in ("NOUN", "PROPN") or token.lower_ == "one"
    return noun and len(token) > 1 and token.lower_ not in PLACES | COLOURS


def _is_a_break(token: Token) -> bool:
    """As `blue` in `woman blue jeans`."""
    return (
        token.lower_ in PLACES | COLOURS or token.pos_ in ("ADJ", "ADV", "DET", "NUM") or token.tag_ in ("VBZ", "VBP")
    )
