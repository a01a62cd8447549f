"""The control signals: parsing them from rows, laying them out as prompts, and scoring captions against them."""
