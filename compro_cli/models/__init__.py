"""The prompt network and GPT-2, in torch."""
