"""Models with random weights and a made-up tokenizer, which cost what real ones do and need no download."""

QWEN = {"model_type": "qwen2", "num_key_value_heads": 2, "max_position_embeddings": 32768, "tie_word_embeddings": True}
SHAPES = {
    "qwen2.5-1.5b": {
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
    },
    "qwen3.5-70m": {
        "model_type": "qwen3_5_text",
        "vocab_size": 49152,
        "hidden_size": 512,
        "intermediate_size": 1536,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "head_dim": 64,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
    "qwen2.5-2m": {  # It has the proportions of qwen2.5-1.5b in its MLP and its head, and heads that share their keys.
        "vocab_size": 2048,
        "hidden_size": 192,
        "intermediate_size": 1120,
        "num_hidden_layers": 3,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    },
    "tiny": {
        "vocab_size": 1024,
        "hidden_size": 256,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def save_random_model(folder, shape):
    """A prompt takes one token a byte. Every other token is a word, and only one of them ends a response."""
    import torch
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

    config = AutoConfig.for_model(**QWEN | SHAPES[shape], eos_token_id=0, pad_token_id=0)
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokens += [f"Ġw{number}" for number in range(len(tokens), config.vocab_size)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=TEMPLATE).save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
