"""The revisit and recall exams: from the frames so far and a stated motion, predict the view."""

from vin.exams.revisit.evaluation import evaluate
from vin.exams.revisit.laser import LaserTask
from vin.exams.revisit.paths import path_error
from vin.exams.revisit.pictures import PictureTask
from vin.exams.revisit.recall import RecallTask
from vin.exams.revisit.task import NothingToAsk, Result, Task
from vin.exams.revisit.walks import Faults
from vin.exams.revisit.yard import YardTask, examine_yard

__all__ = [
    "Faults",
    "LaserTask",
    "NothingToAsk",
    "PictureTask",
    "RecallTask",
    "Result",
    "Task",
    "YardTask",
    "evaluate",
    "examine_yard",
    "path_error",
]
