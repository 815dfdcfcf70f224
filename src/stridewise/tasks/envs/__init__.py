"""Worlds of many turns."""
