"""These graders run programs."""
