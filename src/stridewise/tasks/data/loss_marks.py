"""Reads the marks by which a conversation says which of its turns `sft` learns.

`weight` and the other names in `_SWITCHES` all mean the same, and `masked` means the opposite. A weight that is other
than 0 or 1 is refused, and so is loss on another role's turn.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.core.problems import Message
from stridewise.tasks.data.fields import Unusable, by_plain_name
from stridewise.tasks.data.readers.cells import cell_text
from stridewise.utils.errors import quoted

_WEIGHTS = ("loss_mask", "step_loss_mask", "loss_weight", "loss_scale")
_SWITCHES = (*_WEIGHTS, "weight", "loss", "train", "training", "trainable")
_MASKED = "masked"
"""torchtune's mark is true for a turn with no loss."""
_SPANS = ("train_detail", "train_details")
LOSS_MARKS = (*_SWITCHES, _MASKED, *_SPANS)
_TRUTH = {"1": True, "true": True, "0": False, "false": False}


def reply_marks(messages: Sequence[Message]) -> tuple[bool | None, ...]:
    """Say of each of the assistant's turns whether it carries loss. None stands for a turn with no mark."""
    marks = []
    for message in messages:
        mark = _mark(message.turn or {})
        if message.role == "assistant":
            marks.append(mark)
        elif mark:
            raise Unusable(
                f"a turn with the role {quoted(message.role)} is marked to carry loss, which only the assistant's "
                "turns can. Set its mark to 0, or leave the mark out."
            )
    return tuple(marks)


def refuse_record_weights(columns: Mapping[str, Any]) -> None:
    fields = by_plain_name(columns)
    for name in _WEIGHTS:
        if cell_text(fields.get(name)).lower() not in ("", "1", "true"):
            raise Unusable(
                f"it has a {name} for the whole record, which sft cannot apply. "
                'Give "weight": 0 to each turn that carries no loss, or list spans in no_loss.'
            )


def _mark(turn: Mapping[str, Any]) -> bool | None:
    fields = by_plain_name(turn)
    if spans := next((name for name in _SPANS if fields.get(name)), None):
        raise Unusable(f"a turn has {spans}, which sft cannot apply. List the last reply's spans in no_loss.")
    marks = set()
    for name in (*_SWITCHES, _MASKED):
        if not (value := cell_text(fields.get(name))):
            continue
        if value.lower() not in _TRUTH:
            raise Unusable(
                f"a turn's {name} is {quoted(value)}, but a turn either carries loss or does not. Write 0 or 1."
            )
        marks.add(_TRUTH[value.lower()] != (name == _MASKED))
    if len(marks) > 1:
        raise Unusable("a turn's marks, such as weight and train, disagree on whether it carries loss. Keep one.")
    return marks.pop() if marks else None
