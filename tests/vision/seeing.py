"""Tiny random vision-language models, pictures for them, and transformers' own way from both to log-probs."""

import io
import json

import numpy as np
import tiny
from PIL import Image

KINDS = ("idefics3", "smolvlm", "qwen2_5_vl")
SPECIAL = ["<image>", "<|image_pad|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "\n"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
WORDS = tiny.WORDS + SPECIAL
TILE = 16


def placeholder(kind):
    return "<|image_pad|>" if kind == "qwen2_5_vl" else "<image>"


def template(kind):
    """As the real ones, it takes only lists of parts."""
    shown = "so <|image_pad|> and" if kind == "qwen2_5_vl" else "<image>"
    return (
        "<s>{% for m in messages %}{% for part in m.content %} "
        f"{{{{ '{shown}' if part.type == 'image' else part.text.strip() }}}}"
        "{% endfor %} </s>{% endfor %}{% if add_generation_prompt %} now{% endif %}"
    )


def save_model(folder, kind):
    import torch
    import transformers as hf

    text = tiny.SIZES | {"vocab_size": len(WORDS)}
    tower = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.1}
    shared = {"image_token_id": WORDS.index(placeholder(kind)), "pad_token_id": tiny.EOS}
    if kind == "qwen2_5_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [1, 1, 2]}
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}
        processor = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 128, "longest_edge": 1024})
    else:
        text["model_type"], shared["scale_factor"] = "llama", 2
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": TILE}
        made = hf.Idefics3ImageProcessorPil if kind == "idefics3" else hf.SmolVLMImageProcessorPil
        processor = made(size={"longest_edge": 4 * TILE}, max_image_size={"longest_edge": TILE})
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **shared)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # whatever each family's own initialisation is, the image must matter
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.15)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer = tiny.tokenizer(words=WORDS)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template(kind)}))
    return folder


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def noise(seed, width=32, height=24):
    return encoded(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)))


class Plain:
    """The model as a user of transformers runs it. Nothing here comes from Stridewise."""

    def __init__(self, folder, **sizing):
        import torch
        import transformers as hf

        self.model = hf.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        self.kind = self.model.config.model_type
        self.images = hf.AutoImageProcessor.from_pretrained(folder, backend="pil", **sizing)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)

    def inputs(self, text, images):
        """`text` is a prompt as the chat template writes it."""
        import transformers as hf

        pictures = [Image.open(io.BytesIO(image)) for image in images]
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        if not images:
            return {"input_ids": self.tokenizer(text, **options)["input_ids"]}
        if self.kind != "qwen2_5_vl":
            made = hf.Idefics3Processor(self.images, self.tokenizer, 4)(images=[pictures], text=[text], **options)
            return {name: made[name] for name in ("input_ids", "pixel_values", "pixel_attention_mask")}
        made = dict(self.images(pictures, return_tensors="pt"))  # Qwen's whole processor needs torchvision
        for grid in made["image_grid_thw"]:
            text = text.replace("<|image_pad|>", "@" * int(grid.prod() // 4), 1)
        return made | {"input_ids": self.tokenizer(text.replace("@", "<|image_pad|>"), **options)["input_ids"]}

    def prompt(self, problem):
        marks = len(problem.images) - problem.question.count("<image>")
        shown = " so <|image_pad|> and " if self.kind == "qwen2_5_vl" else " <image> "
        return self.inputs(
            f"<s> {('<image>' * marks + problem.question).replace('<image>', shown)} </s> now", problem.images
        )

    def logprobs(self, problem, tokens, temperature=1.0):
        """[tokens, vocabulary]. The response goes in as embeddings, so that a placeholder in it is just a token."""
        import torch

        inputs = self.prompt(problem)
        prompt, identity = inputs["input_ids"], self.model.config.image_token_id
        response = torch.from_numpy(tokens)[None]
        inputs["input_ids"] = torch.cat([prompt, response.masked_fill(response == identity, tiny.UNKNOWN)], 1)
        embedded = self.model.get_input_embeddings()(torch.cat([prompt, response], 1))
        if self.kind == "qwen2_5_vl":
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == identity).int()
        with self.model.get_input_embeddings().register_forward_hook(lambda *_: embedded):
            logits = self.model(**inputs, use_cache=False).logits[0, prompt.shape[1] - 1 : -1]
        return (logits / temperature).log_softmax(-1)

    def chosen(self, problem, tokens, temperature=1.0):
        return self.logprobs(problem, tokens, temperature)[range(len(tokens)), tokens]


def save_problems(folder):
    """Three problems that differ only in their image, and one with none."""
    for n in range(3):
        (folder / f"{n}.png").write_bytes(noise(n))
    rows = [{"question": "say ?", "answer": n, "image": f"{n}.png", "subject": "ab"[n % 2]} for n in range(3)]
    rows.append({"question": "say 1 ?", "answer": 1, "subject": "B"})
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "data.jsonl")
