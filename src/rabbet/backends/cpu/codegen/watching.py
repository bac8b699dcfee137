"""Debug mode on the CPU: the host sees each kernel's operands and results."""

import threading

import numpy as np

from rabbet.backends.comparison import compare_step
from rabbet.backends.cpu.runtime.host import Windows
from rabbet.schedule.steps import Step


class Watch:
    """Debug mode's handlers for one step: `before` keeps its operands, `after` judges it."""

    def __init__(self, step: Step, number: int) -> None:
        saved = threading.local()

        def keep(arrays: list[np.ndarray], _: object) -> None:
            saved.reads = {var: np.array(x) for var, x in zip(step.reads, arrays)}

        def judge(arrays: list[np.ndarray], sizes: dict[str, int]) -> None:
            compare_step(step, number, vars(saved).pop("reads"), arrays, sizes)

        self.before = Windows(step.reads.values(), (), keep)
        self.after = Windows([view for _, view in step.writes], step.nodes, judge)
