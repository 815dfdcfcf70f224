"""The stages of `audit`."""
