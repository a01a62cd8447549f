"""Readers and writers for control and output tables."""
