"""`sft` is supervised warm-up, with the trainer and the run folder of `train`."""

from typing import Unpack

from stridewise.commands.options import MoreSettings, SftOptions
from stridewise.commands.resuming import RunCall, where_its_files_are
from stridewise.config.configs import SftConfig
from stridewise.jobs.start import run_config
from stridewise.run import Run, run
from stridewise.trainer.on_step import OnStep, check_on_step
from stridewise.utils.paths import PathLike


def sft(
    recipe: PathLike | None = None,
    *,
    out: PathLike | None = None,
    settings: MoreSettings = None,
    on_step: OnStep | None = None,
    **options: Unpack[SftOptions],
) -> Run:
    """Imitate a file's responses, a run's right rollouts or an environment's expert. The same call again resumes."""
    check_on_step(on_step)
    call = RunCall(out, (settings or {}, options), on_step)
    with where_its_files_are(call, has_own_start=bool(recipe)) as call:
        config, folder = run_config(SftConfig, recipe, call.out, *call.overrides)
        return run(config, folder, call.on_step)
