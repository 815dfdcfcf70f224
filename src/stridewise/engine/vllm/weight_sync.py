"""The first rank writes new weights to a folder that the servers can read, and has the servers load them.

Every version has a path and a name of its own, since a server caches by those.

vLLM's CPU backend does not reload a head that is tied to the embeddings, so with full weights such a model's gap grows.
That backend also crashes if it must split a prompt, so it needs a large `--max-num-batched-tokens`.
"""

import copy
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from secrets import token_hex
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import Tensor

from stridewise.core.ranks import Ranks
from stridewise.engine.learner.checkpoint import gathered, writing
from stridewise.engine.model.model import Model, like
from stridewise.engine.model.source import no_progress_bars
from stridewise.engine.vllm.client import Server, ServerError, run_calls
from stridewise.engine.vllm.sampler import Weights
from stridewise.utils.errors import brief

_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"


def adapter_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give an adapter's weights the names that they have in PEFT's files."""
    return {f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in tensors.items()}


class Publisher:
    def __init__(
        self, model: Model, weight_sync: "WeightSync", ranks: Ranks, on_published: Callable[[Weights], None]
    ) -> None:
        """`model` is not sharded yet. Its empty modules are kept, to write the weights under their files' names."""
        self._skeleton = model.copied(lambda old: like(old, torch.empty_like(old, device="meta"), old.requires_grad))
        self._weight_sync = weight_sync
        self._ranks = ranks
        self._on_published = on_published

    def publish(self, model: Model) -> None:
        adapter = model.adapter
        tensors: dict[str, Tensor] = {}
        by_weight: dict[int, Tensor] = {}  # Tied weights stay one tensor.
        for name, weight in (model.trainable() if adapter else model.module.state_dict(keep_vars=True)).items():
            if id(weight) not in by_weight:
                whole = gathered(weight)
                dtype = model.dtype if whole.is_floating_point() and not adapter else whole.dtype
                by_weight[id(weight)] = whole.to("meta" if self._ranks.index else "cpu", dtype).contiguous()
            tensors[name] = by_weight[id(weight)]
        write = partial(self._write_adapter if adapter else self._write_model, tensors)
        self._on_published(self._ranks.lead(lambda: self._weight_sync.send(write)))

    def _write_adapter(self, tensors: dict[str, Tensor], folder: Path) -> None:
        """Write the files that PEFT would. PEFT itself would also gather the sharded base weights."""
        config = copy.copy(self._skeleton.adapter.active_peft_config)
        adapted = {name.partition(".lora_")[0] for name in tensors}
        linear = [name for name in adapted if not hasattr(self._skeleton.module.get_submodule(name), "parameter_name")]
        config.target_modules = {name.rpartition(".")[2] for name in linear}  # Experts are in `target_parameters`.
        config.save_pretrained(folder)
        save_file(adapter_tensors(tensors), folder / "adapter_model.safetensors")

    def _write_model(self, tensors: dict[str, Tensor], folder: Path) -> None:
        with no_progress_bars():
            self._skeleton.module.save_pretrained(folder, state_dict=tensors)


class WeightSync:
    """The versions of one model's weights, on disk and on the servers. Only the first rank uses it."""

    def __init__(self, servers: Sequence[Server], folder: Path, prefix: str, lora: bool) -> None:
        """`prefix` begins the names of this model's adapters, also after a resume."""
        self._servers = servers
        self._folder = folder.resolve()
        self._prefix = prefix
        self._lora = lora

    def reset(self) -> None:
        """Leave the servers as they were started, and no files."""
        on_all(self._servers, partial(self._unload, kept=None) if self._lora else self._restore)
        shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        with suppress(ServerError):
            if all(server.is_alive() for server in self._servers):
                self.reset()
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):
            self._folder.parent.rmdir()

    def send(self, write: Callable[[Path], None]) -> Weights:
        version = token_hex(8)
        folder = self._folder / version
        name = f"{self._prefix}{version}"
        folder.mkdir(parents=True)
        with writing():
            write(folder)
        load = partial(self._replace, name, folder) if self._lora else partial(_reload, str(folder))
        try:
            on_all(self._servers, load)
        except ServerError as error:
            raise ServerError(f"{error} It must be able to read {folder}.") if error.status else error from None
        for older in set(self._folder.iterdir()) - {folder}:  # The newest stays, since a server may read it again.
            shutil.rmtree(older, ignore_errors=True)
        return Weights(version, name if self._lora else None)

    def _restore(self, server: Server) -> None:
        """A server reads a hub id at `main`, whatever it was started with. So it gets a copy of any other revision."""
        path = base_card(server)["root"]
        info = _call_optional(server, "/server_info?config_format=json", None, _DEV_MODE)
        revision = info["vllm_config"]["model_config"]["revision"]
        if revision not in (None, "main") and not Path(path).is_absolute() and not Path(path).is_dir():
            try:
                files = snapshot_download(path, revision=revision, allow_patterns=["*.safetensors", "*.json"])
            except (OSError, ValueError) as error:
                raise ServerError(
                    f"The server {server.address} holds {path} at {revision}, which cannot be read here: "
                    f"{brief(error).rstrip('.')}. Serve a folder, so that a run can put it back."
                ) from None
            with writing():
                path = str(shutil.copytree(files, self._folder / token_hex(8)))
        _reload(path, server)

    def _replace(self, name: str, folder: Path, server: Server) -> None:
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}  # This makes a retry harmless.
        _call_optional(server, "/v1/load_lora_adapter", body, "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        self._unload(server, kept=name)

    def _unload(self, server: Server, kept: str | None) -> None:
        for card in server.call("/v1/models")["data"]:
            if card["id"].startswith(self._prefix) and card["id"] != kept:
                server.call("/v1/unload_lora_adapter", {"lora_name": card["id"]})


def on_all(servers: Sequence[Server], work: Callable[[Server], Any]) -> list[Any]:
    return run_calls(servers, [partial(work, server) for server in servers], len(servers))


def base_card(server: Server) -> dict[str, Any]:
    """Return what the server says about the model with which it was started."""
    try:
        card = next(card for card in server.call("/v1/models")["data"] if not card.get("parent"))
        return {name: card[name] for name in ("root", "max_model_len")}
    except (LookupError, TypeError, AttributeError, StopIteration):
        raise ServerError(
            f"{server.address} answers, but not as vLLM does. Give the address of `vllm serve`."
        ) from None


def _reload(path: str, server: Server) -> None:
    _call_optional(server, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}, _DEV_MODE)
    for cache in ("prefix", "mm", "encoder"):  # Otherwise an image that it has seen before crashes the server.
        server.call(f"/reset_{cache}_cache", {})


def _call_optional(server: Server, path: str, body: dict[str, Any] | None, switches: str) -> Any:
    try:
        return server.call(path, body)
    except ServerError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise ServerError(f"{error} It takes new weights only if started with {switches}.", error.status) from None
        raise
