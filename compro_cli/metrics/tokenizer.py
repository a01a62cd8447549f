"""Tokenization as in coco-caption: lowercase Penn Treebank tokens without punctuation.

coco-caption starts Stanford's PTBTokenizer in a Java process. A regular expression needs no Java runtime, and can be
called for one caption at a time, as REINFORCE does.
"""

import re

from compro_cli.text.words import normalize_unicode

Tokens = tuple[str, ...]

_ASCII_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_BRACKET_TOKENS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_ABBREVIATION_TEXT = """
    mr mrs ms dr jr sr prof gen capt lt sgt rev st rd ave blvd ct mt ft sq vs etc inc co corp ltd bros dept univ
    jan feb apr aug sep sept oct nov dec calif fla penn
"""
_TOKEN_PATTERN = re.compile(
    rf"""
      -[lr][rsc]b-                                      # A bracket that is already tokenized.
    | [^\W_]+(?=n't\b) | n't\b | '(?:s|re|m|ve|ll|d)\b  # Clitics.
    | can(?=not\b) | (?:gon|wan)(?=na\b) | got(?=ta\b)
    | (?:[a-z]\.){{2,}}(?!\w) | (?:{"|".join(_ABBREVIATION_TEXT.split())})\.(?![a-z]{{2}})
    | [a-z]\.(?=\s+\S|") | no\.(?=\s?\d) | \w+\.(?=[,;:])  # Other periods that end no sentence.
    | [a-z][^\W_]*(?:[.!?][a-z][^\W_]*)+                # "example.com", or two sentences without a space.
    | [-+]?\d+(?:[.,:]\d+)+ | [-+]\d+
    | (?-i:[A-Z]+(?:&[A-Z]+)+)
    | (?:[od]')?\w+(?:[-/]\w+)*
    | [?!]{{2,}}
    | [^\w\s'"`.?!,:;\u2013\u2014\u2026-]  # coco-caption drops this punctuation, but keeps symbols and brackets.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def tokenize_caption(caption: str) -> Tokens:
    text = normalize_unicode(caption).translate(_ASCII_QUOTES)
    return tuple(_BRACKET_TOKENS.get(token, token.lower()) for token in _TOKEN_PATTERN.findall(text))
