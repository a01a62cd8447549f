"""The documented length and repetition rules, implemented slowly on decoded text as a transformers logits processor."""

import math
import re
from itertools import islice

import torch

from compro_cli.engine.params import LengthRule
from compro_cli.engine.repetition import PRESENCE_PENALTY
from compro_cli.models.gpt2 import EOS_TOKEN_ID
from compro_cli.text.words import FUNCTION_WORDS, count_words


def get_stem(token):
    return re.sub("(?<!s)s$", "", token.lower())


def ends_with_repetition(token_ids):
    is_consecutive = any(token_ids[-size:] == token_ids[-2 * size : -size] for size in (1, 2, 3))
    return is_consecutive or any(token_ids[start : start + 4] == token_ids[-4:] for start in range(len(token_ids) - 4))


class ReferenceLogitsProcessor:
    def __init__(self, tokenizer, vocabulary, rule, length_control, length_levels, decay):
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.tokens = tokenizer.batch_decode(vocabulary[:, None])
        self.rule = rule
        self.decay = decay
        self.min_words = 1
        self.max_words = 30
        self.target_words = 0
        if length_control is not None and rule is not LengthRule.OFF:
            self.min_words = length_control.min_words
            self.max_words = length_control.max_words
            self.target_words = min(length_control.max_words, length_levels.ranges[length_control.level_index][1])

    def __call__(self, input_ids, scores):
        logprobs = scores[:, self.vocabulary].log_softmax(dim=-1)
        processed_scores = torch.full_like(scores, -math.inf)
        for beam, token_ids in enumerate(input_ids.tolist()):
            text = self.tokenizer.decode(token_ids)
            written_stems = {get_stem(self.tokenizer.decode([token_id])) for token_id in token_ids}
            last_word_token_count = self.count_last_word_tokens(token_ids)
            allowed_indices = (
                index
                for index in logprobs[beam].argsort(descending=True).tolist()
                if self.is_allowed(text, self.tokens[index], last_word_token_count)
                and not ends_with_repetition([*token_ids, self.vocabulary[index].item()])
            )
            for index in islice(allowed_indices, 2 * len(input_ids) + 1):
                token = self.tokens[index]
                is_content_word = token[0] == " " and token[1:].lower() not in FUNCTION_WORDS
                is_repeated = is_content_word and get_stem(token) in written_stems
                processed_scores[beam, self.vocabulary[index]] = logprobs[beam, index] - PRESENCE_PENALTY * is_repeated
            processed_scores[beam, EOS_TOKEN_ID] = self.compute_eos_score(text, logprobs[beam, -1])
        return processed_scores

    def count_last_word_tokens(self, token_ids):
        counts = range(1, len(token_ids) + 1)
        return next((count for count in counts if self.tokenizer.decode(token_ids[-count:])[0] == " "), 0)

    def is_allowed(self, text, token, last_word_token_count):
        extended_text = text + token
        if token[0] != " " and last_word_token_count + 1 + (token == "-") > 6:
            return False
        if not re.fullmatch(r" ?[^\W_]+|[-,]|'(s|t|re|m|ve|ll|d)", token) or extended_text[0] != " ":
            return False
        if (text.endswith("-") and not token.isalnum()) or (text.endswith((",", "'s")) and token in ("-", ",", "'s")):
            return False
        if count_words(extended_text) != self.max_words:
            return count_words(extended_text) < self.max_words
        is_function_word = token[0] == " " and token[1:].lower() in FUNCTION_WORDS
        return token not in (",", "'s") and not (self.rule is LengthRule.WINDOW and is_function_word)

    def compute_eos_score(self, text, logprob):
        word_count = count_words(text)
        if not word_count or text.endswith("-"):
            return -math.inf
        if self.rule is LengthRule.WINDOW:
            if word_count < self.min_words or text.endswith((",", "'s")) or text.split()[-1].lower() in FUNCTION_WORDS:
                return -math.inf
        elif word_count == self.max_words:
            return 0
        if self.min_words <= word_count <= self.target_words:
            return logprob + math.log(self.decay ** (self.target_words - word_count))
        return logprob
