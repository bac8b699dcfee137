"""Programs that take no gradient and capture their weights, so that those are prepacked."""

import contextlib
import dataclasses
import itertools
from functools import cached_property

import numpy as np
from support.programs import layers
from support.programs import statements as forms
from support.programs.program import Program
from support.programs.scope import UnsoundError, require
from support.programs.writer import INVALID, Writer


def convolution_with_norm(on):
    """A batch norm by running statistics, which is folded where they are all weights."""
    require(not on.writer.exact)
    text = layers.convolution(on)
    channels = on.writer.tried([f"y = {text}"], ["y"])["y"].shape[1]
    mean, variance = on.of_shape(channels), f"abs({on.of_shape(channels)}) + 0.5"
    weight, bias = (on.pick([None, on.of_shape(channels)]) for _ in range(2))
    return f"F.batch_norm({text}, {mean}, {variance}, {weight}, {bias})"


class InferenceProgram(Program):
    @cached_property
    def cases(self):
        """At the end, one of the weights has changed and the others have not been written."""
        cases = Program.cases.func(self)
        for name in self._having("captured")[-1:]:
            inputs = self.inputs | {name: np.roll(self.inputs[name], 1)}
            with contextlib.suppress(*INVALID):
                cases += [cases[0], (inputs, self.eager(inputs))]
        return cases


class InferenceWriter(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.given = {*self.inputs}
        self.planned = [block for block in self.planned if block != self._gradient]
        if self.theme == "images":
            self.families = [*self.families, *[[convolution_with_norm]] * 8]
        else:
            self.families = [*self.families, *[forms.PRODUCTS] * 12, [layers.narrow_product]]

    def _gradient(self):
        raise UnsoundError

    def program(self):
        program = super().program()
        roles = program.roles | {
            name: "captured"
            for name, x in program.inputs.items()
            if name not in self.given and self.named not in x.shape and self.chance(0.9)
        }
        return InferenceProgram(**dataclasses.asdict(program) | {"roles": roles})


def inference_program(seed):
    for attempt in itertools.count():
        with contextlib.suppress(*INVALID):
            program = InferenceWriter([seed, attempt]).program()
            if "captured" in program.roles.values() and program.cases:
                return program
