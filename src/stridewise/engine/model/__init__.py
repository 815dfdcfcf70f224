"""A Hugging Face model, with its tokenizer and its vision encoder."""
