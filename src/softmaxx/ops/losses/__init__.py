"""Losses and other functions of the distribution of a row."""
