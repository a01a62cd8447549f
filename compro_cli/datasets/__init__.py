"""Readers for grounded caption datasets."""
