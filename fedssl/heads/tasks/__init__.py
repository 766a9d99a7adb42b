"""The tasks that come with fedssl, with one file for each kind of label. `--task` chooses one."""

from fedssl.heads.tasks.auto import Auto
from fedssl.heads.tasks.classes import Classes
from fedssl.heads.tasks.defects import Defects
from fedssl.heads.tasks.findings import Findings
from fedssl.heads.tasks.groups import Groups
from fedssl.heads.tasks.masks import Masks
from fedssl.heads.tasks.numbers import Numbers

__all__ = ["Auto", "Classes", "Defects", "Findings", "Groups", "Masks", "Numbers"]
