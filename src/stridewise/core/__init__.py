"""The types, protocols and settings that every part shares."""
