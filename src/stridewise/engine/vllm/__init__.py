"""Rollouts from vLLM servers, over HTTP."""
