"""SHAPE (arXiv 2604.06636) and its baseline MRT (arXiv 2503.07572)."""
