"""These modules get rollouts from vLLM servers over HTTP."""
