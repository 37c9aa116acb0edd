"""Where a plain search ends a completion."""

import tiny_models

WORDS = tiny_models.tokenizer()


def plain_end(words, token_ids, strings):
    """Decodes every prefix whole, after a letter so that a first space stays."""
    letter = words.encode("q", add_special_tokens=False)
    for length in range(1, len(token_ids) + 1):
        text = words.decode(letter + token_ids[:length], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if any(string in text for string in strings):
            return length
    return None
