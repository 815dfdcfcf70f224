"""Check one model's servers at the start of a run, and build the parts that use them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from secrets import token_hex

from stridewise.core.ranks import Ranks
from stridewise.core.seeds import derive
from stridewise.core.types import Group, Message, Problem, Request, Rollout, as_tokens
from stridewise.engine.learner.learner import TorchLearner, TruncatedIS
from stridewise.engine.model.model import Model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ServerSettings
from stridewise.engine.vllm.client import Server, ServerError
from stridewise.engine.vllm.sampler import ServerSampler
from stridewise.engine.vllm.weight_sync import Publisher, WeightSync, base_card, on_all
from stridewise.utils.errors import InputError

TEST_PROMPT = "What is 17 × 23? Say so in words, 日本語 too."


class Service:
    def __init__(
        self,
        servers: Sequence[Server],
        source: ModelSource,
        settings: ServerSettings,
        lora: bool,
        folder: Path,
        ranks: Ranks,
    ) -> None:
        """New weights go through `folder`, which is this model's own. The servers are checked, and not yet changed."""
        self._servers, self._source, self._ranks = servers, source, ranks
        if lora and source.base:
            raise InputError(
                f"A server takes one adapter on its own weights, so it cannot sample a new adapter on {source.name}. "
                "Export that, serve the export and name it as --model; or go on with its run by `train --from`."
            )
        self.correction = TruncatedIS(settings.gap_cap, settings.max_gap)
        self.sampler = ServerSampler(servers, source, settings.requests, ranks.index, ranks.lead(token_hex))
        self._weight_sync = WeightSync(servers, folder, f"stridewise-{derive(str(folder.resolve())):x}-", lora)
        with _as_input_error():
            self.context: int = min(min(own) for own in ranks.each(lambda: on_all(servers, self._check)))
            """All the servers take at least this many tokens."""

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The servers begin and end with their own weights, whatever a killed run left in them."""
        with _as_input_error():
            self._ranks.lead(self._weight_sync.reset)
        try:
            yield
        finally:
            if not self._ranks.index:
                self._weight_sync.close()

    def publisher(self, model: Model) -> Publisher:
        return Publisher(model, self._weight_sync, self._ranks, self.sampler.use)

    def begin(self, learner: TorchLearner, temperature: float) -> None:
        """`learner` has the starting weights. Sending them shows, before any work, that new ones will arrive."""
        if not self._source.base:
            self._check_weights(learner, temperature)
        with _as_input_error():
            learner.publish()
        if self._source.base:  # The servers held only the base of that checkpoint or adapter until now.
            self._check_weights(learner, temperature)

    def _check_weights(self, learner: TorchLearner, temperature: float) -> None:
        """Compare log-probs, since a model's name proves nothing."""
        for tried in [1.0] if temperature == 1 else [1.0, 2.0]:  # A fault shows most at 2, vLLM's highest temperature.
            with _as_input_error():
                trials = self._ranks.lead(partial(on_all, self._servers, partial(self._test_group, tried)))
            for server, group in zip(self._servers, trials, strict=True):
                if (found := learner.gap([group], tried)) <= self.correction.max_gap:
                    continue
                if tried != 1:
                    raise InputError(
                        f"The server {server.address} gives log-probs from before the temperature. "
                        "Start it with --logprobs-mode processed_logprobs."
                    )
                raise InputError(
                    f"The server {server.address} holds another model than {self._source.name}: their log-probs differ "
                    f"by {found:.2f} a token. Start it with that model, unquantised."
                )

    def _test_group(self, temperature: float, server: Server) -> Group:
        prompt = self._source.tokenizer.render([Message("user", TEST_PROMPT)])
        samples = self.sampler.draw(server, Request(prompt, 4, 16, temperature, seed=0))
        return Group(Problem("", (), ""), prompt, tuple(map(Rollout.of, samples)))

    def _check(self, server: Server) -> int:
        """Check the server's tokenizer, and return its context length."""
        card, tokenizer = base_card(server), self._source.tokenizer
        size = len(tokenizer.hf)
        text = f"{TEST_PROMPT} {tokenizer.decode(as_tokens(range(0, size, max(1, size // 64))))}"
        answer = server.call("/tokenize", {"prompt": text, "add_special_tokens": False})
        if not isinstance(answer, dict) or answer.get("tokens") != tokenizer.encode(text).tolist():
            raise InputError(
                f"The server {server.address} holds {card['root']}, which has another tokenizer than "
                f"{self._source.name}. Start it with that model."
            )
        return int(card["max_model_len"])


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        raise InputError(str(error)) from None
