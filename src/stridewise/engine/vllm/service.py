"""Check one model's servers at the start of a run, and build the parts that use them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from secrets import token_hex

from stridewise.core.arrays import as_tokens
from stridewise.core.protocols import Scorer
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import Group
from stridewise.core.seeds import derive
from stridewise.engine.learner.correction import TruncatedIS
from stridewise.engine.model.model import Model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.vllm.checks import TEST_PROMPT, follows_adapter, logprob_gap, test_group
from stridewise.engine.vllm.client import Server, ServerError
from stridewise.engine.vllm.sampler import ServerSampler
from stridewise.engine.vllm.weight_sync import Publisher, WeightSync, base_card, on_all
from stridewise.utils.errors import InputError


class ServerService:
    """The servers that sample one model, and the way by which its new weights reach them."""

    serves_guides = False
    needs_model = True

    def __init__(
        self,
        servers: Sequence[Server],
        source: ModelSource,
        correction: TruncatedIS,
        requests: int,
        lora: bool,
        folder: Path | None,
        ranks: Ranks,
    ) -> None:
        """New weights go through `folder`, which is this model's own. Without one, the servers are never changed."""
        self._servers = servers
        self._source = source
        self._ranks = ranks
        self._max_gap = correction.max_gap
        if lora and source.base:
            raise InputError(
                f"A server takes one adapter on its own weights, so it cannot sample a new adapter on {source.name}. "
                "Export that, serve the export and name it as --model; or go on with its run by `train --from`."
            )
        self.sampler = ServerSampler(servers, source, requests, ranks.index, ranks.lead(token_hex))
        self._weight_sync = None
        if folder:
            self._weight_sync = WeightSync(servers, folder, f"stridewise-{derive(str(folder.resolve())):x}-", lora)
        with as_input_error():
            contexts_by_rank = ranks.each(lambda: on_all(servers, partial(checked_context, source)))
        self.context: int = min(map(min, contexts_by_rank))
        """The number of tokens that every server takes."""

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The servers begin and end with their own weights, whatever a killed run left in them."""
        if self._weight_sync:
            with as_input_error():
                self._ranks.lead(self._weight_sync.reset)
        try:
            yield
        finally:
            if self._weight_sync and not self._ranks.index:
                self._weight_sync.close()

    def publisher(self, model: Model) -> Publisher | None:
        self._model = model
        return Publisher(model, self._weight_sync, self._ranks, self.sampler.use) if self._weight_sync else None

    def release(self) -> None:
        """Free nothing, because a server has a device of its own."""

    def check_against(self, scorer: Scorer, publish: Callable[[], None], temperature: float) -> None:
        """Show, before any work, that the servers compute what the model does, and that new weights will arrive."""
        with as_input_error():
            if self._source.base:  # The servers hold only the base of that checkpoint or adapter until now.
                publish()
            groups = self._check_weights(scorer, temperature)
            if self._model.adapter and self._weight_sync:
                follows = follows_adapter(self._model, scorer, publish, partial(self._test_groups, 1.0), groups)
                if not all(follows):
                    raise InputError(
                        f"The server {self._servers[follows.index(False)].address} takes an adapter, but does not "
                        "apply it as PEFT does. Start it without --lora-target-modules, or choose other lora_targets."
                    )
            if not self._source.base:
                publish()

    def _check_weights(self, scorer: Scorer, temperature: float) -> list[Group]:
        """Return each server's test group at temperature 1."""
        groups = self._test_groups(1.0)
        for server, group in zip(self._servers, groups, strict=True):
            if (found := logprob_gap(scorer, [group])) > self._max_gap:
                fix = "that model" if self._weight_sync or not self._source.base else "an export of that model"
                raise InputError(
                    f"The server {server.address} holds another model than {self._source.name}: their log-probs differ "
                    f"by {found:.2f} a token. Start it with {fix}, unquantised."
                )
        if temperature != 1:  # A fault shows most at 2, vLLM's highest temperature.
            for server, group in zip(self._servers, self._test_groups(2.0), strict=True):
                if logprob_gap(scorer, [group], 2.0) > self._max_gap:
                    raise InputError(
                        f"The server {server.address} gives log-probs from before the temperature. "
                        "Start it with --logprobs-mode processed_logprobs."
                    )
        return groups

    def _test_groups(self, temperature: float) -> list[Group]:
        def of(server: Server) -> Group:
            return test_group(self._source, partial(self.sampler.draw, server), temperature)

        return self._ranks.lead(lambda: on_all(self._servers, of))


def checked_context(source: ModelSource, server: Server) -> int:
    """Check the server's tokenizer, and return its context length."""
    card = base_card(server)
    tokenizer = source.tokenizer
    size = len(tokenizer.hf)
    text = f"{TEST_PROMPT} {tokenizer.decode(as_tokens(range(0, size, max(1, size // 64))))}"
    answer = server.call("/tokenize", {"prompt": text, "add_special_tokens": False})
    if not isinstance(answer, dict) or answer.get("tokens") != tokenizer.encode(text).tolist():
        raise InputError(
            f"The server {server.address} holds {card['root']}, which has another tokenizer than "
            f"{source.name}. Start it with that model."
        )
    return int(card["max_model_len"])


@contextmanager
def as_input_error() -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        raise InputError(str(error)) from None
