"""The papers' recipes load, and run once a tiny model and tiny sizes stand in for theirs."""

from pathlib import Path

import pytest

import stridewise
from stridewise.config.recipes import SftRecipe, TrainRecipe
from stridewise.session.session import run_recipe
from stridewise.tasks.data.benchmarks import BENCHMARKS

RECIPES = sorted((Path(__file__).parents[2] / "recipes" / "papers").glob("*.toml"))


def test_every_paper_has_a_recipe():
    methods = {run_recipe(TrainRecipe, file, None)[0].method for file in RECIPES if "sft" not in file.stem}
    assert methods == {"stride-ngram", "shape", "ctrl-r", "stride-feedback"}


@pytest.mark.parametrize("file", RECIPES, ids=lambda file: file.stem)
def test_a_recipe_says_that_it_was_not_run_and_runs_small(file, tiny_model, tiny_data, tmp_path):
    assert file.read_text().startswith("# NOT RUN BY US.")
    recipe, _ = run_recipe(SftRecipe if "sft" in file.stem else TrainRecipe, file, None)
    assert {recipe.data, recipe.eval_data} - {None} <= {benchmark.name for benchmark in BENCHMARKS}
    if "sft" in file.stem:
        return
    assert not recipe.warnings()
    small = {"model": tiny_model, "data": tiny_data, "eval_data": "none", "steps": 1, "prompts": 2, "max_new_tokens": 8}
    if recipe.ctrl_r.guide:
        (tmp_path / "library.toml").write_text('pause = ["so now"]')
        small |= {"patterns": tmp_path / "library.toml", "ctrl_r.fit_tokens": 100}
    small |= {"feedback.verifier": tiny_model} if recipe.feedback.use else {}
    assert stridewise.train(file, out=tmp_path / "run", settings=small).steps == 1
