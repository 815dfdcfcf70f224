"""Write a tiny Llama with random weights, whose tokens are BabyAI's words: python make_model.py FOLDER"""

import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = """
<unk> <user> <agent> <end> . , : 1 2 3 4 5 6 You Your are in a the grid of rooms Answer with one action mission see
carry nothing That is no ahead left right turn go forward pick up drop toggle done to open closed locked put next and
then after you on your front behind object red green blue purple yellow grey ball box key door wall
"""
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<agent> {{ m.content }} <end> "
    "{% else %}<user> {{ m.content }} {% endif %}{% endfor %}{% if add_generation_prompt %}<agent>{% endif %}"
)


def make_model(folder: str) -> None:
    ids = {word: number for number, word in enumerate(WORDS.split())}
    core = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        eos_token="<end>",
        extra_special_tokens=["<user>", "<agent>"],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(ids),
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=2048,
        initializer_range=0.05,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
        bos_token_id=None,
        eos_token_id=ids["<end>"],
    )
    LlamaForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    make_model(sys.argv[1])
