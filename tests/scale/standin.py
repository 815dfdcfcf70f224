"""A stand-in for a vLLM server, on plain transformers. The contract tests hold it to what the real one does.

Like the real one, it keeps an adapter by its name, and serves cached prefixes until it is told otherwise.
"""

import base64
import copy
import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import tiny
import torch
from transformers import AutoConfig, AutoTokenizer
from vision import seeing

STATED = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
COMPUTING = threading.Lock()
"""transformers cannot load two models at once."""


class Refusal(Exception):
    pass


class StandIn:
    def __init__(self, folder, key=None, context=512, processed=True, development=True, noise=0.0, **sizing):
        self.root, self.key, self.context, self.sizing = str(folder), key, context, sizing
        self.processed, self.development, self.noise = processed, development, noise
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model, self.adapters, self.cached, self.calls = self._load(folder), {}, {}, []
        self.revision, self.hub = None, {}
        """`hub` has the folder that a hub id stands for at `main`."""
        self.generated = 0
        self.images = {}
        """Whether each image that is listed as encoded still is."""
        self.before = lambda path, body: None
        """For tests to replace. It may raise a Refusal, wait, or return True to drop the connection."""

    def _load(self, folder):
        if hasattr(AutoConfig.from_pretrained(folder), "vision_config"):
            self.image_processor = seeing.Plain(self.root, **self.sizing)
            return type(self.image_processor.model).from_pretrained(folder, dtype=torch.float32).eval()
        return tiny.plain_model(folder)

    def answer(self, path, body):
        if path == "/v1/models":
            base = {"id": "served", "root": self.root, "parent": None, "max_model_len": self.context}
            return {"data": [base, *({"id": name, "parent": "served"} for name in self.adapters)]}
        if path == "/tokenize":
            return {"tokens": self.tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])}
        if path == "/v1/completions" and "prompt_logprobs" in body:
            return {"choices": [{"index": 0, "prompt_logprobs": self._prompt_logprobs(body)}]}
        if path == "/v1/completions":
            return {"choices": [self._as_text(choice) for choice in self._generate(body, body, body["prompt"])]}
        if path == "/inference/v1/generate":
            return self._with_images(body)
        if not self.development:
            raise Refusal(404, "Not Found")
        if path == "/server_info?config_format=json":
            return {"vllm_config": {"model_config": {"revision": self.revision}}}
        if path == "/v1/load_lora_adapter":
            from peft import PeftModel

            loaded = PeftModel.from_pretrained(copy.deepcopy(self.model), body["lora_path"]).merge_and_unload()
            self.adapters.setdefault(body["lora_name"], loaded)
        elif path == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        elif path == "/collective_rpc":
            folder = body["kwargs"]["weights_path"]
            self.model, self.images = self._load(self.hub.get(folder, folder)), dict.fromkeys(self.images, False)
        elif path == "/reset_encoder_cache":
            self.images.clear()
        elif path == "/reset_prefix_cache":
            self.cached.clear()
        elif path != "/reset_mm_cache":
            raise Refusal(404, "Not Found")
        return {"success": True}

    @torch.no_grad()
    def _generate(self, body, sampling, prompt, **pixels):
        assert sampling.keys() >= STATED
        if body["model"] and body["model"] not in self.adapters:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if len(prompt) + sampling["max_tokens"] > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")
        if sampling["temperature"] > 2:
            raise Refusal(400, "temperature must be in [0, 2]")
        if sampling["n"] > 1 and not sampling["temperature"]:
            raise Refusal(400, "n must be 1 when using greedy sampling.")
        strings = sampling.get("stop", [])
        if len(strings) > 4:
            raise Refusal(400, "Too many stop strings")
        model = self.cached.setdefault(
            (body["model"], body["cache_salt"]), self.adapters.get(body["model"], self.model)
        )
        stops = {*sampling["stop_token_ids"], *([] if sampling["ignore_eos"] else [tiny.EOS])}
        choices = live = [(index, [], []) for index in range(sampling["n"])]
        rngs = [np.random.default_rng(sampling["seed"] + index) for index, _, _ in choices]
        while live:
            rows = [prompt + tokens for _, tokens, _ in live]
            for (index, tokens, places), logits in zip(live, self._last_logits(model, rows, **pixels), strict=True):
                rng = rngs[index]
                logits += self.noise * torch.from_numpy(rng.normal(size=len(logits)))
                logprobs = (logits / (sampling["temperature"] or 1)).log_softmax(-1)
                token = int(rng.choice(len(logits), p=logprobs.exp()) if sampling["temperature"] else logits.argmax())
                shown = logprobs if self.processed else logits.log_softmax(-1)
                tokens.append(token)
                places.append({token: float(shown[token])})
            live = [one for one in live if one[1][-1] not in stops and len(one[1]) < sampling["max_tokens"]]
            live = [one for one in live if not any(text in self.detokenize(one[1], sampling) for text in strings)]
        self.generated += sum(len(tokens) for _, tokens, _ in choices)
        return choices

    @torch.no_grad()
    def _prompt_logprobs(self, body):
        """Each position has its own token and the likeliest ones, at temperature 1 whatever the request says."""
        prompt = body["prompt"]
        if body["model"] != "served":
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if len(prompt) + body["max_tokens"] > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")
        if body["prompt_logprobs"] > 20:
            raise Refusal(400, "Requested prompt logprobs is greater than max allowed: 20")
        positions = [None]
        logits = self.model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0, :-1]
        for token, logprobs in zip(prompt[1:], logits.log_softmax(-1), strict=True):
            ranked = logprobs.argsort(descending=True).tolist()
            listed = [token, *ranked[: body["prompt_logprobs"]]]
            positions.append({one: {"logprob": float(logprobs[one]), "rank": ranked.index(one) + 1} for one in listed})
        return positions

    def detokenize(self, tokens, sampling):
        return self.tokenizer.decode(tokens, skip_special_tokens=sampling.get("skip_special_tokens", True))

    def _last_logits(self, model, rows, **pixels):
        if pixels:
            return [self._after_images(model, tokens, **pixels) for tokens in rows]
        return model(input_ids=torch.tensor(rows), use_cache=False).logits[:, -1].double()

    def _after_images(self, model, tokens, shown, **pixels):
        """Past the first `shown` tokens, a placeholder goes in as its embedding and stands for no image."""
        table, ids = model.get_input_embeddings(), tokens[:shown] + [tiny.UNKNOWN] * (len(tokens) - shown)
        embedded = table(torch.tensor([tokens]))
        with table.register_forward_hook(lambda *_: embedded):
            return model(input_ids=torch.tensor([ids]), use_cache=False, **pixels).logits[0, -1].double()

    def _as_text(self, choice):
        index, tokens, places = choice
        logprobs = {
            "token_logprobs": [place[token] for place, token in zip(places, tokens, strict=True)],
            "top_logprobs": [{f"token_id:{token}": value for token, value in place.items()} for place in places],
        }
        return {"index": index, "token_ids": tokens, "logprobs": logprobs}

    def _with_images(self, body):
        images = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
        if not all(self.images.setdefault(image, True) for image in images):
            raise Refusal(500, "Encoder cache miss")
        ids = body["token_ids"]
        end = np.flatnonzero(np.equal(ids, self.model.config.image_token_id))[len(images) - 1] + 1
        inputs = self.image_processor.inputs(self.tokenizer.decode(ids[:end]), images)
        shown = inputs.pop("input_ids")[0].tolist()
        prompt, inputs["shown"] = shown + ids[end:], len(shown)
        choices = []
        for index, tokens, places in self._generate(body, body["sampling_params"], prompt, **inputs):
            tops = [[{"token_id": token, "logprob": value} for token, value in place.items()] for place in places]
            content = [top[0] | {"top_logprobs": top[: body["sampling_params"]["logprobs"] or 1]} for top in tops]
            choices.append({"index": index, "token_ids": tokens, "logprobs": {"content": content}})
        return {"choices": choices, "prompt_token_ids": prompt}


@contextmanager
def serving(folder, port=0, **options):
    """Yields the StandIn, with its `url`."""
    standin = StandIn(folder, **options)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            given, status, answer = self.headers.get("Authorization"), 200, None
            try:
                if standin.before(self.path, body):
                    return self.connection.shutdown(socket.SHUT_RDWR)
                if standin.key and self.path.startswith("/v1") and given != f"Bearer {standin.key}":
                    raise Refusal(401, f"Unauthorized: {given}")  # as a careless proxy might
                if self.path != "/health":
                    with COMPUTING:
                        standin.calls.append((self.path, body))
                        answer = standin.answer(self.path, body)
            except Refusal as refusal:
                status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())
            return None

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 256

    with Listener(("127.0.0.1", port), Handler) as server:
        standin.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield standin
        finally:
            server.shutdown()
