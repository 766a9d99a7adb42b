"""The default task, which picks another by looking at the labels."""

from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.task import Task
from fedssl.heads.tasks.classes import Classes
from fedssl.heads.tasks.defects import Defects
from fedssl.heads.tasks.findings import Findings
from fedssl.heads.tasks.groups import Groups
from fedssl.heads.tasks.masks import Masks
from fedssl.heads.tasks.numbers import Numbers


class Auto(Task):
    """Picks the task that suits the labels.

    That is `Defects` if there is a class of good images, `Masks` if there are masks, and `Groups`
    for slices or tiles of labelled files. Otherwise it is `Classes`, or for a table of targets
    `Numbers` if all are numbers and `Findings` if not.
    """

    def bind(self, outputs: Outputs, settings: Settings) -> Task:
        return _task_for(outputs).bind(outputs, settings)


def _task_for(outputs: Outputs) -> Task:
    if outputs.has_good_class:
        return Defects()
    if outputs.has_masks:
        return Masks()
    if outputs.is_in_parts:
        return Groups()
    if not outputs.targets:
        return Classes()
    return Numbers() if all(outputs.numbers) else Findings()
