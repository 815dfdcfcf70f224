"""Score known tokens under a model, trained or frozen, by the same pass that the learner uses."""

from collections.abc import Sequence

import numpy as np
import torch

from stridewise.core.arrays import Floats
from stridewise.core.protocols import TokenScores
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.rollouts import Group, rollouts_of
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.learner.partition import DUMMY_BATCH, Partition, split_rows
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.model.model import Model
from stridewise.engine.settings import LearnerSettings


class TorchScorer:
    def __init__(self, model: Model, settings: LearnerSettings | None = None, ranks: Ranks = ALONE) -> None:
        """Of `settings`, only the size of a micro-batch is read."""
        self._model = model
        self._ranks = ranks
        self._partition = Partition(model, settings or LearnerSettings(), ranks)

    @catch_oom("score responses", "Lower micro_batch_tokens.")
    def score(self, groups: Sequence[Group], temperature: float) -> list[TokenScores]:
        rows = split_rows(groups).groups
        owners = self._partition.owners(rows)
        scored_here = self._score_share(rows, owners, temperature or 1.0)
        row_owners = [owner for group, owner in zip(rows, owners, strict=True) for _ in group.rollouts]
        scored_rows = self._ranks.collect(lambda: scored_here, row_owners)
        values = np.concatenate([np.zeros((2, 0), np.float32), *scored_rows], axis=1)

        scores = []
        start = 0
        for rollout in rollouts_of(groups):
            aligned = np.zeros((2, len(rollout.tokens)), np.float32)
            aligned[:, rollout.mask] = values[:, start : start + rollout.length]
            scores.append(TokenScores(logprobs=aligned[0], entropy=aligned[1]))
            start += rollout.length
        return scores

    def _score_share(self, rows: Sequence[Group], owners: Sequence[int], temperature: float) -> list[Floats]:
        """Return the log-probs and entropies of each of this rank's rows, as [2, policy tokens]."""
        statistics = []
        lengths = []
        for batch in self._partition.for_scoring(rows, owners):
            logprobs, entropy = run_pass(self._model, batch, temperature)
            if batch is not DUMMY_BATCH:
                statistics.append(torch.stack([logprobs, entropy]))
                lengths += [row.length for row in rollouts_of(batch)]
        if not statistics:
            return []
        downloaded = torch.cat(statistics, dim=1).cpu()
        return [part.numpy() for part in downloaded.split(lengths, dim=1)]
