"""`train` is the main job: reinforcement learning."""

from typing import Unpack

from stridewise.commands.options import MoreSettings, TrainOptions
from stridewise.commands.resuming import RunCall, where_its_files_are
from stridewise.config.configs import TrainConfig
from stridewise.jobs.samplers import check_sampler
from stridewise.jobs.start import run_config
from stridewise.run import Run, run
from stridewise.trainer.on_step import OnStep, check_on_step
from stridewise.utils.paths import PathLike


def train(
    recipe: PathLike | None = None,
    *,
    out: PathLike | None = None,
    settings: MoreSettings = None,
    on_step: OnStep | None = None,
    from_checkpoint: PathLike | None = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Train a model by reinforcement learning. The same call again resumes the run, and so does `out` alone.

    Keyword arguments override the TOML `recipe`. Any other setting goes in `settings`, as in `{"loss.kl": 0.01}`.
    `on_step` is called with the metrics of each step, and stops the run by returning True.
    `from_checkpoint` forks another run, whose settings are then the defaults.
    """
    check_on_step(on_step)
    call = RunCall(out, (settings or {}, options), on_step)
    with where_its_files_are(call, has_own_start=bool(recipe or from_checkpoint)) as call:
        config, folder = run_config(TrainConfig, recipe, call.out, *call.overrides, from_checkpoint=from_checkpoint)
        check_sampler(config)
        return run(config, folder, call.on_step, from_checkpoint)
