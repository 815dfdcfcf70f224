"""Helpers that know nothing of training: errors, the console, files and users' code."""
