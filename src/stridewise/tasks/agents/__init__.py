"""A user's agent as an Env: its function runs its own loop against an endpoint that speaks OpenAI's protocol."""
