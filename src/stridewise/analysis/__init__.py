"""Evaluation, its statistics, the audit and the report."""
