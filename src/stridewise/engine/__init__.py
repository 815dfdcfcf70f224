"""The engine loads models, samples from them and trains them."""
