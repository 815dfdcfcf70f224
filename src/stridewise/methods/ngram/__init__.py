"""STRIDE's discriminative n-gram patterns (arXiv 2606.15866)."""
