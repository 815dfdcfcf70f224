"""Environments give the policy its prompts and answer its turns."""
