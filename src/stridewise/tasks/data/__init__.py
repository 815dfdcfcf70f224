"""Data files become problems here."""
