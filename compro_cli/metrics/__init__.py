"""Caption metrics: BLEU, ROUGE-L, CIDEr-D, noun agreement, METEOR and SPICE."""
