"""Turns data files into problems."""
