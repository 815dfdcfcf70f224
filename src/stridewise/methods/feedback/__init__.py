"""STRIDE's language feedback (arXiv 2605.18851), and Tango, its baseline: a verifier is trained beside the policy."""
