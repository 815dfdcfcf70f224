"""Run an update's passes again in less memory if they run out of it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from stridewise.engine.cpu.memory import is_out_of_memory
from stridewise.engine.learner.batches import MicroBatch
from stridewise.engine.learner.totals import Totals
from stridewise.engine.model.model import Model, checkpoint_layers
from stridewise.utils import console

Pass = Callable[[MicroBatch, Totals], None]
"""A function that runs the model on a micro-batch, and adds what it measures to the totals."""


class Retry:
    """The limits that running out of memory has put on one rank's passes. They hold for the rest of the run.

    A token's share of the loss is fixed before the responses are divided, so the gradient stays the same.
    """

    def __init__(self, model: Model, checkpointing: bool, give_up_graphs: Callable[[], bool]) -> None:
        """`give_up_graphs` frees what the samplers keep during updates, and returns whether there was anything."""
        self._model = model
        self._give_up_graphs = give_up_graphs
        self._can_add_checkpointing = not checkpointing and model.module.supports_gradient_checkpointing
        self._most_tokens: int | None = None

    def run(self, batches: list[MicroBatch], one_pass: Pass, adds_gradient: bool) -> Totals:
        """Make a pass for each batch, and replace the batches with the pieces that were run.

        Passes that add a gradient must begin with none, since a failed attempt's cannot be told from an earlier one.
        """
        while True:
            # An attempt works on copies, so that a failed one leaves no log-probs behind.
            pieces = [replace(piece) for piece in self._within_limit(batches)]
            totals = Totals()
            for piece in pieces:
                if not self._attempt(one_pass, piece, totals, adds_gradient):
                    break
            else:
                batches[:] = pieces
                return totals
            if adds_gradient:
                self._model.module.zero_grad()
            gc.collect()  # The error's traceback has held the failed pass's tensors.
            torch.cuda.empty_cache()

    def _within_limit(self, batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        for batch in batches:
            if self._most_tokens and batch.tokens > self._most_tokens and batch.responses > 1:
                yield from self._within_limit(batch.halves())
            else:
                yield batch

    def _attempt(self, one_pass: Pass, batch: MicroBatch, totals: Totals, adds_gradient: bool) -> bool:
        """Return whether the pass had enough memory. If it had not, the limits are now lower."""
        try:
            one_pass(batch, totals)
        except (MemoryError, RuntimeError) as error:
            # With sharded weights, the other ranks are waiting inside the pass that has failed.
            if self._model.root or not is_out_of_memory(error) or not self._lower_limits(batch, adds_gradient):
                raise
            return False
        return True

    def _lower_limits(self, failed: MicroBatch, adds_gradient: bool) -> bool:
        """Return whether there was a limit left to lower."""
        if self._give_up_graphs():
            change = "without the sampler's cache and graphs in memory"
        elif failed.responses > 1:
            self._most_tokens = max(half.tokens for half in failed.halves())
            change = f"in passes of at most {self._most_tokens:,} tokens"
        elif adds_gradient and self._can_add_checkpointing:
            checkpoint_layers(self._model.module)
            self._can_add_checkpointing = False
            change = "with gradient checkpointing"
        else:
            return False
        console.warn(f"The update ran out of memory. It is made again {change}, and so are later ones.")
        return True
