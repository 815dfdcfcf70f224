"""Sample from vLLM servers. Token ids go in and come out, and every sampling setting is stated."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np

from stridewise.core.arrays import Floats, Tokens, as_tokens
from stridewise.core.samples import Request, Sample
from stridewise.engine.model.source import ModelSource
from stridewise.engine.sampler.generation import has_stopped
from stridewise.engine.vllm.client import Server, ServerError, run_calls
from stridewise.utils.images import upright

PLAIN = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
    "ignore_eos": True,
    "logprobs": 0,
}
"""The settings that give the model's own distribution whatever the server's defaults, and stop only at `stop_ids`."""
MOST_STOP_STRINGS = 4
"""A server refuses a request with more, unless VLLM_MAX_STOP_STRINGS allows them."""


@dataclass(frozen=True)
class Weights:
    """The fields by which a request names one version of a model's weights."""

    salt: str
    """Each version has a new salt, so that the prefix cache never serves an earlier one."""
    adapter: str | None = None


@dataclass(frozen=True)
class _Choice:
    tokens: Tokens
    logprobs: list[float]


class ServerSampler:
    def __init__(self, servers: Sequence[Server], source: ModelSource, at_once: int, first: int, salt: str) -> None:
        """`first` is the server that takes the first request. It should differ from rank to rank."""
        self._servers = servers
        self._source = source
        self._at_once = at_once
        self._round_robin = count(first)
        self.use(Weights(salt))

    def use(self, weights: Weights) -> None:
        self._weights = weights
        self._cached_on: dict[int, Server] = {}
        """The server whose prefix cache has a prompt with its response, by the hash of those tokens."""

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        assert not any(request.guide for request in requests), "a guide needs the logits"
        chosen = [self._server_for(request) for request in requests]
        calls = [partial(self.draw, server, request) for server, request in zip(chosen, requests, strict=True)]
        results = run_calls(self._servers, calls, self._at_once)
        for server, request, samples in zip(chosen, requests, results, strict=True):
            if request.keep and len(self._servers) > 1:
                for sample in samples:
                    whole = np.concatenate([request.prompt, sample.tokens])
                    self._cached_on[hash(whole.tobytes())] = server
        return results

    def draw(self, server: Server, request: Request) -> list[Sample]:
        if request.count > 1 and not request.temperature:  # vLLM refuses several greedy samples.
            return self.draw(server, replace(request, count=1)) * request.count
        stop_rule = self._stop_rule(request)
        samples = [_sample_of(choice, request) for choice in self._complete(server, request, stop_rule)]
        if stop_rule and any(sample.cut_off and len(sample.tokens) < request.max_new_tokens for sample in samples):
            # The server decodes otherwise, and saw a stop string where we see none. The seed repeats its draws.
            samples = [_sample_of(choice, request) for choice in self._complete(server, request, {})]
        return samples

    def _stop_rule(self, request: Request) -> dict[str, Any]:
        """Return the settings that spare a server the tokens after a stop string. `_sample_of` decides the end."""
        tokenizer = self._source.tokenizer
        if not request.until or request.until != tokenizer.until:
            return {}
        return {
            "stop": tokenizer.stop_strings[:MOST_STOP_STRINGS],
            "include_stop_str_in_output": True,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    def _server_for(self, request: Request) -> Server:
        """Return the server that has cached the request's parent, or else the next in turn."""
        if request.parent is not None and (server := self._cached_on.get(hash(request.parent.tobytes()))):
            return server
        return self._servers[next(self._round_robin) % len(self._servers)]

    def _complete(self, server: Server, request: Request, stop_rule: Mapping[str, Any]) -> list[_Choice]:
        sampling = PLAIN | {
            "n": request.count,
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "seed": request.seed % 2**62,  # The server adds the index of each response.
            "stop_token_ids": sorted(request.stop_ids),
            **stop_rule,
        }
        common = {"model": self._weights.adapter, "cache_salt": self._weights.salt, "return_token_ids": True}
        with _protocol(server):
            choices = (self._with_images if request.images else _of_text)(server, request, common, sampling)
            whole = all(0 < len(c.tokens) == len(c.logprobs) and np.isfinite(c.logprobs).all() for c in choices)
        if len(choices) != request.count or not whole:
            raise ServerError(f"The server {server.address} did not give {request.count} whole responses. See its log.")
        return choices

    def _with_images(
        self, server: Server, request: Request, common: Mapping[str, Any], sampling: Mapping[str, Any]
    ) -> list[_Choice]:
        """The server must make of each image the tokens that the learner has."""
        image_processor = self._source.image_processor
        assert image_processor
        body = {
            "token_ids": with_placeholders(request, self._source),
            "content_parts": [{"type": "image_url", "url": _data_url(image)} for image in request.images],
            "sampling_params": sampling,
        }
        answer = server.call("/inference/v1/generate", {**common, **body})
        if answer["prompt_token_ids"] != request.prompt.tolist():
            raise ServerError(
                f"The server {server.address} makes {len(answer['prompt_token_ids'])} tokens of a prompt with images, "
                f"which differ from the learner's {len(request.prompt)}. Start it with --mm-processor-kwargs "
                f"'{image_processor.processor_settings()}'."
            )
        return [
            _Choice(as_tokens(choice["token_ids"]), [place["logprob"] for place in choice["logprobs"]["content"]])
            for choice in sorted(answer["choices"], key=lambda choice: choice["index"])
        ]


def with_placeholders(request: Request, source: ModelSource) -> list[int]:
    """Return the prompt as vLLM takes it, with a single placeholder for each image."""
    image_processor = source.image_processor
    prompt = request.prompt.tobytes()
    parts = []
    for image in request.images:
        assert image_processor
        before, _, prompt = prompt.partition(source.tokenizer.encode(image_processor.text(image)).tobytes())
        parts += [before, as_tokens([image_processor.placeholder_id]).tobytes()]
    return np.frombuffer(b"".join([*parts, prompt]), np.int64).tolist()


def _of_text(server: Server, request: Request, common: Mapping[str, Any], sampling: Mapping[str, Any]) -> list[_Choice]:
    body = {"prompt": request.prompt.tolist(), "add_special_tokens": False, "return_tokens_as_token_ids": True}
    answer = server.call("/v1/completions", {**common, **sampling, **body})
    return [
        _Choice(as_tokens(choice["token_ids"]), choice["logprobs"]["token_logprobs"])
        for choice in sorted(answer["choices"], key=lambda choice: choice["index"])
    ]


@contextmanager
def _protocol(server: Server) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ServerError(
            f"The server {server.address} did not answer with token ids and their log-probs. Use vLLM 0.32 or later."
        ) from None


def _sample_of(choice: _Choice, request: Request) -> Sample:
    """A server may go on past `until`, so the response is cut here. A server gives no entropies."""
    length = len(choice.tokens)
    possible_ends = range(1, length + 1) if request.until else [length]
    end = next((end for end in possible_ends if has_stopped(request, choice.tokens[:end])), None)
    logprobs: Floats = np.array(choice.logprobs[:end], np.float32)
    entropy = np.full_like(logprobs, np.nan)
    return Sample(choice.tokens[:end], logprobs, entropy, cut_off=end is None)


@lru_cache(maxsize=64)
def _data_url(image: bytes) -> str:
    """Encode the pixels that the learner sees."""
    file = io.BytesIO()
    upright(image).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
