"""The task that the labels call for."""

from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.task import Task
from fedssl.heads.tasks.classes import Classes
from fedssl.heads.tasks.defects import Defects
from fedssl.heads.tasks.findings import Findings
from fedssl.heads.tasks.groups import Groups
from fedssl.heads.tasks.masks import Masks
from fedssl.heads.tasks.numbers import Numbers


class Auto(Task):
    """Becomes the task that suits the labels."""

    def bind(self, outputs: Outputs, settings: Settings) -> Task:
        if outputs.has_good_class:
            return Defects().bind(outputs, settings)
        if outputs.has_masks or outputs.is_in_parts:
            return (Masks() if outputs.has_masks else Groups()).bind(outputs, settings)
        if not outputs.targets:
            return Classes().bind(outputs, settings)
        return (Numbers() if all(outputs.numbers) else Findings()).bind(outputs, settings)
