"""Trained weights and AdamW's state on disk, as safetensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stridewise.errors import InputError, RunError, brief

WEIGHTS, OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


def save(folder: Path, weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise RunError("The weights are no longer finite, so they were not saved. Try a lower --lr.")
    state = {
        f"{name}/{kind}": value for name, w in weights.items() for kind, value in optimizer.state.get(w, {}).items()
    }
    try:
        save_file({name: weight.detach().contiguous() for name, weight in weights.items()}, folder / WEIGHTS)
        save_file({name: value.contiguous() for name, value in state.items()}, folder / OPTIMIZER)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(brief(error)) from None


def load_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    stored = _read(folder / WEIGHTS)
    if {name: w.shape for name, w in stored.items()} != {name: w.shape for name, w in weights.items()}:
        raise InputError(f"{folder} holds the weights of another model. Give the model with which the run began.")
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(stored[name])


def stored_names(folder: Path) -> list[str]:
    with _opened(folder / WEIGHTS) as stored:
        return list(stored.keys())


def load_optimizer(folder: Path, weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    places = {name: place for place, name in enumerate(weights)}
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in _read(folder / OPTIMIZER).items():
        name, _, kind = key.rpartition("/")
        state.setdefault(places[name], {})[kind] = value.clone()  # or it would hold the file open after pruning
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _read(file: Path) -> dict[str, Tensor]:
    with _opened(file) as stored:
        return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (it is not a dict)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as stored:
            yield stored
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{file} cannot be read: {brief(error)}. Remove its checkpoint to use the one before."
        ) from None
