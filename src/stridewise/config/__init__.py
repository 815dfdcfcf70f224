"""Recipes put the parts' settings together, and are resolved from files and flags."""
