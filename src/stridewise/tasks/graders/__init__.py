"""Graders: find the answer in a response and compare it with the gold one."""
