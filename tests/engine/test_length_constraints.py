import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compro_cli.engine.length_constraints import MAX_WORD_TOKENS, LengthConstraints, WordCountState
from compro_cli.engine.params import LengthRule, Search
from compro_cli.engine.vocabulary import TokenType, Vocabulary
from compro_cli.formats.manifests import LENGTH_LEVELS, ModelSize
from compro_cli.models.gpt2 import EOS_TOKEN_ID, load_tokenizer
from compro_cli.signals.request import LengthControl
from compro_cli.text.words import FUNCTION_WORDS, count_words


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(load_tokenizer(ModelSize.BASE).batch_decode([[index] for index in range(EOS_TOKEN_ID + 1)]))


def compute_eos_probabilities(rule, control, levels="coco", decay=None):
    """Return the EOS probability after 0 to 30 words, if the model's is always 0.25."""
    search_params = Search(length_rule=rule, decay=decay)
    constraints = LengthConstraints.from_controls([control], LENGTH_LEVELS[levels], search_params)
    state = WordCountState(np.arange(31)[None], np.ones((1, 31), int), np.full((1, 31), TokenType.WORD_START))
    return np.exp(constraints.compute_eos_scores(state, np.log(np.full((1, 31), 0.25))))[0]


@pytest.mark.parametrize("level_index", range(4))
@pytest.mark.parametrize(("levels", "decay"), [("coco", 0.90), ("flickr", 0.85)])
def test_eos_decay_matches_paper_appendix(levels, decay, level_index):
    min_words, max_words = LENGTH_LEVELS[levels].ranges[level_index]
    control = LengthControl(min_words, max_words, level_index)
    paper = compute_eos_probabilities(LengthRule.PAPER, control, levels)
    window = compute_eos_probabilities(LengthRule.WINDOW, control, levels)
    expected = [decay ** (max_words - word_count) * 0.25 for word_count in range(min_words, max_words + 1)]
    assert paper[1 : max_words + 1] == pytest.approx([0.25] * (min_words - 1) + expected[:-1] + [1])
    assert window[: max_words + 1] == pytest.approx([0] * min_words + expected)


def test_decay_option_overrides_level_decay():
    probabilities = compute_eos_probabilities(LengthRule.WINDOW, LengthControl(10, 14, 1), decay=0.5)
    assert probabilities[12] == pytest.approx(0.25 / 4)


def test_eos_decay_ends_at_level_upper_bound():
    assert compute_eos_probabilities(LengthRule.WINDOW, LengthControl(1, 60, 1))[14:] == pytest.approx([0.25] * 17)


def test_off_rule_forces_eos_only_at_default_max_words():
    assert compute_eos_probabilities(LengthRule.OFF, LengthControl(10, 14, 1)) == pytest.approx([0] + [0.25] * 29 + [1])


def test_vocabulary_excludes_symbols(vocabulary):
    text = vocabulary.decode_tokens(np.flatnonzero(vocabulary.token_types).tolist())
    assert {character for character in text if not character.isalnum()} == set(" ,-'")


@given(
    rule=st.sampled_from(LengthRule), bounds=st.lists(st.integers(1, 12), min_size=2, max_size=2), seed=st.integers(0)
)
def test_allowed_token_sequences_satisfy_length_rule(vocabulary, rule, bounds, seed):
    min_words, max_words = sorted(bounds)
    control = LengthControl(min_words, max_words, 0)
    constraints = LengthConstraints.from_controls([control], LENGTH_LEVELS["coco"], Search(length_rule=rule))
    max_words = 30 if rule is LengthRule.OFF else max_words
    rng = np.random.default_rng(seed)
    state = WordCountState.create_empty(1)
    token_ids = []
    while True:
        text = vocabulary.decode_tokens(token_ids)
        assert state.word_counts.item() == count_words(text) <= max_words
        assert len(token_ids) <= max_words * MAX_WORD_TOKENS
        can_finish = np.isfinite(constraints.compute_eos_scores(state, np.zeros((1, 1)))).item()
        if can_finish:
            assert text and not text.endswith("-")
        if can_finish and rule is LengthRule.WINDOW:
            assert count_words(text) >= min_words
            assert vocabulary.decode_tokens(token_ids[-1:]).lower() not in {",", "'s"}
            assert state.last_word_token_counts > 1 or text.split()[-1].lower() not in FUNCTION_WORDS
        allowed_types = list(TokenType(constraints.get_allowed_token_types(state).item()))
        if not allowed_types:
            assert can_finish
            return
        token_ids.append(rng.choice(np.flatnonzero(vocabulary.token_types == rng.choice(allowed_types))))
        state = state.append_tokens(vocabulary.token_types[token_ids[-1:]][None])
