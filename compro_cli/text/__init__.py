"""English text processing: words, part-of-speech tags, noun phrases and word vectors."""
