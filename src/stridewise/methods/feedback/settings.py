"""The settings of stride-feedback and tango."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from stridewise.core.settings import Hashed, Role, Settings

_PLACES = {"verifier_prompt": ("problem", "steps"), "redirect_prompt": ("problem", "review", "instruction")}
CARRIED = ("verifier_prompt", "redirect_prompt", "mend", "branch", "analyses", "critique_tokens")
"""The folder of a trained verifier keeps these, as the defaults for using it."""


class FeedbackPrompts(Settings):
    """The verifier, and the words with which it and the policy are addressed."""

    verifier: Annotated[str | None, Role.PATH, Role.FLAG, Hashed("verifier_revision")] = None
    """The verifier's model. In training it is `model` by default: with `lora`, a second adapter on one base."""
    critique_tokens: int | None = Field(None, ge=1)
    """The length limit of a critique. The default is `max_new_tokens`."""
    verifier_prompt: str = (
        "Check this solution step by step.\n\nProblem: {problem}\n\n{steps}\n\n"
        'For each step write one line: "Step N:", a short analysis, and [correct] or [incorrect]. '
        'Then judge the answer with "Final: [correct]" or "Final: [incorrect]".'
    )
    """What the verifier is asked. It needs `{problem}` and `{steps}`."""
    redirect_prompt: str = "{problem}\n\nAn earlier attempt, with a critique of each step:\n{review}\n\n{instruction}"
    """What the policy is asked at an anchor. It needs `{problem}`, `{review}` and `{instruction}`."""
    mend: str = "Step {step} is wrong. Keep the steps before it, mend it, and finish."
    """The instruction at the first wrong step."""
    branch: str = "These steps are right. Keep them, and go on in another way."
    """The instruction at an earlier step."""
    analyses: bool = True
    """False is an ablation: the policy sees the verdicts, but no text of the critique."""

    @field_validator("verifier")
    @classmethod
    def _from_home(cls, model: str | None) -> str | None:
        return str(Path(model).expanduser()) if model and model.startswith("~/") else model

    @field_validator("verifier_prompt", "redirect_prompt", "mend", "branch")
    @classmethod
    def _has_its_places(cls, template: str, info: ValidationInfo) -> str:
        needed = _PLACES.get(info.field_name or "", ())
        if missing := [name for name in needed if f"{{{name}}}" not in template]:
            raise ValueError(f"the template needs {{{missing[0]}}}")
        for name in re.findall(r"(?<![\w\\}])\{([a-z_]+)\}", template):  # but \boxed{answer} is plain text
            if name not in (needed or ("step",)):
                raise ValueError(f"nothing can be filled in for {{{name}}}. It takes {', '.join(needed or ['step'])}")
        return template


class FeedbackSettings(FeedbackPrompts):
    """The co-trained verifier. The method sets `use`."""

    use: Literal["redirect", "step-rewards"] | None = None
    """What the critiques are for: redirecting failed solutions, or tango's rewards for steps."""
    generator_steps: int = Field(3, ge=1)
    """The number of generator steps in a round, which then has its verifier steps."""
    verifier_steps: int = Field(1, ge=1)
    """The number of verifier steps in a round."""
    rounds: int = Field(3, ge=1)
    """The number of rounds before each redirection step."""
    warmup: int = Field(0, ge=0)
    """The number of verifier steps before the first round. They count toward `steps`. The paper has 40."""
    critiques: int = Field(5, ge=2)
    """The number of critiques of one solution, which are a group."""
    verifier_lr: float | None = Field(None, gt=0)
    """The verifier's learning rate, in place of `lr`."""
    frozen: bool = False
    """True is an ablation: the verifier writes its critiques, and is not trained."""
    anchors: int = Field(5, ge=1)
    """Redirect from this many steps, ending at the first wrong one. 1 is an ablation."""
    redirections: int = Field(5, ge=2)
    """The number of samples from one anchor, which are a group."""
    measure: bool = True
    """Spend extra rollouts on `correction_rate` and its control. They are not trained on."""
    step_weight: float = Field(0.1, gt=0, le=1)
    """Tango's a, the weight of the step rewards, at the start."""
    last_step_weight: float = Field(0.001, gt=0, le=1)
    """Tango's a, from `decay_steps` on."""
    decay_steps: int = Field(200, ge=1)
    """The number of steps over which a decays exponentially."""

    @model_validator(mode="after")
    def _decays(self) -> Self:
        if self.last_step_weight > self.step_weight:
            raise ValueError("last_step_weight must not exceed step_weight")
        return self
