"""Training of a prompt network against a frozen GPT-2, in torch."""
