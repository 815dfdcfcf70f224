"""The proving ground: a tiny task in which it is known which words help."""
