"""A named model that is shown the problems must be able to read them."""

from collections.abc import Iterable, Mapping

from stridewise.core.problems import Message, Problem, TurnExtras
from stridewise.jobs.models import Sources
from stridewise.methods.spec import NamedModel
from stridewise.utils.errors import InputError


def refuse_unreadable_images(models: Mapping[str, NamedModel], sources: Sources, problems: Iterable[Problem]) -> None:
    pictured = next((problem for problem in problems if problem.images), None)
    if not pictured:
        return
    for name, model in models.items():
        if model.server:
            raise InputError(
                f"A {name} on a server is sent only tokens, and {pictured.id} has an image. Leave out its server."
            )
        if not model.writing:
            continue
        try:
            sources[name].tokenizer.check_prompt([Message("user", "?")], pictured.images, TurnExtras())
        except InputError as error:
            raise InputError(
                f"The {name} {model.source} cannot read the image of {pictured.id}. Give a {name} that takes images."
            ) from error
