"""These modules wrap a Hugging Face model, its tokenizer and its vision encoder."""
