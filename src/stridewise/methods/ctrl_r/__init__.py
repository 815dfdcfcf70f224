"""Ctrl-R (arXiv 2603.01641): sample from a guide μ that favours rare reasoning patterns, and correct for it."""
