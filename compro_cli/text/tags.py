"""Names for the part-of-speech tags that HanTa assigns, which are those of the CLAWS5 tag set."""

# A tag's prefix is its word class.
NOUN_PREFIX = "N"
COMMON_NOUN_PREFIX = "NN"
ADJECTIVE_PREFIX = "AJ"
LEXICAL_VERB_PREFIX = "VV"

SINGULAR_NOUN = "NN1"
PLURAL_NOUN = "NN2"
PERSONAL_PRONOUN = "PNP"
INDEFINITE_PRONOUN = "PNI"

ARTICLE = "AT0"
DETERMINER = "DT0"
POSSESSIVE_DETERMINER = "DPS"
POSSESSIVE_MARKER = "POS"
CARDINAL_NUMBER = "CRD"
ORDINAL_NUMBER = "ORD"

ADJECTIVE = "AJ0"
ADVERB = "AV0"
ADVERB_PARTICLE = "AVP"
PREPOSITION = "PRP"
PREPOSITION_OF = "PRF"
COORDINATING_CONJUNCTION = "CJC"
INFINITIVE_MARKER = "TO0"
PUNCTUATION = "PUN"
ALPHABETIC_SYMBOL = "ZZ0"
UNCLASSIFIED = "UNC"

MODAL_VERB = "VM0"
BASE_VERB = "VVB"
THIRD_PERSON_VERB = "VVZ"
INFINITIVE_VERB = "VVI"
PAST_TENSE_VERB = "VVD"
PRESENT_PARTICIPLE = "VVG"
PAST_PARTICIPLE = "VVN"
FINITE_BE = "BE"  # Not in CLAWS5: `correct_tags` assigns it to every finite form of "be".

# The forms of "have" (VH), "do" (VD) and "be" (VB) have the same final letters as those of lexical verbs (VV).
PRESENT_TENSE_TAGS = frozenset({BASE_VERB, THIRD_PERSON_VERB, "VHB", "VHZ", "VDB", "VDZ"})
PRESENT_TENSE_BE_TAGS = frozenset({"VBB", "VBZ"})
PRESENT_PARTICIPLE_TAGS = frozenset({PRESENT_PARTICIPLE, "VHG", "VDG", "VBG"})
PAST_FORM_TAGS = frozenset({PAST_TENSE_VERB, PAST_PARTICIPLE, "VHD", "VHN", "VDD", "VDN", "VBD", "VBN"})


def is_noun(tag: str) -> bool:
    return tag.startswith(NOUN_PREFIX)


def is_adjective(tag: str) -> bool:
    return tag.startswith(ADJECTIVE_PREFIX)


def is_lexical_verb(tag: str) -> bool:
    return tag.startswith(LEXICAL_VERB_PREFIX)
