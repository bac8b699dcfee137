"""Each contender's ordinary way to take one training step, or to answer one row."""

import os
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

RATE = 1e-5

# Both inference peers report their use over the network unless they are stopped.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

# A step, which returns its loss, and a reader of Adam's first moments by parameter name.
Trainer = tuple[Callable[[], float], Callable[[], dict[str, np.ndarray]]]


def channels_last(model, inputs):
    import torch

    form = {"memory_format": torch.channels_last}
    return model.to(**form), [x.contiguous(**form) if x.ndim == 4 else x for x in inputs]


def torch_step(backend: str | None, model, inputs, bfloat16: bool) -> Trainer:
    import torch

    model, inputs = channels_last(model, inputs)
    adam = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    forward = torch.compile(model, backend=backend) if backend else model

    def step() -> float:
        adam.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = forward(*inputs)
        loss.backward()
        adam.step()
        return loss.item()

    def moment(p) -> np.ndarray:
        return adam.state[p].get("exp_avg", torch.zeros_like(p)).numpy()

    return step, lambda: {n: moment(p) for n, p in model.named_parameters() if p.requires_grad}


def rabbet_step(model, inputs, bfloat16: bool) -> Trainer:
    import rabbet as rb
    from rabbet import nn, optim

    model, inputs = nn.from_torch(model), [rb.asarray(x.numpy()) for x in inputs]
    if bfloat16:
        model.autocast(rb.bfloat16)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    adam = optim.AdamW(list(trained.values()), RATE)

    @rb.jit
    def step(*inputs):
        loss, grads = rb.value_and_grad(lambda m: m(*inputs))(model)
        adam.step(grads)
        return loss

    def moments() -> dict[str, np.ndarray]:
        state = adam.state_dict()["state"]
        return {name: np.asarray(state[n]["exp_avg"]) for n, name in enumerate(trained)}

    return lambda: float(step(*inputs)), moments


TRAIN = {
    "rabbet": rabbet_step,
    "backend": partial(torch_step, "rabbet"),
    "torch.compile": partial(torch_step, "inductor"),
    "torch": partial(torch_step, None),
}


def export(model, inputs, folder: str) -> dict:
    import torch

    torch.onnx.export(model, inputs, f"{folder}/model.onnx", external_data=False)
    np.savez(f"{folder}/inputs.npz", *(x.numpy() for x in inputs))
    return {}


def torch_forward(model, inputs, bfloat16: bool) -> Callable[[], np.ndarray]:
    import torch

    model, inputs = channels_last(model, inputs)

    def run() -> np.ndarray:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return model(*inputs).float().numpy()

    return run


def from_file(load: Callable, folder: str, bfloat16: bool) -> Callable[[], np.ndarray]:
    """Loads on the first call, so that its time is that from a file to the first answer."""
    inputs, loaded = list(np.load(f"{folder}/inputs.npz").values()), []

    def run() -> np.ndarray:
        if not loaded:
            loaded.append(load(f"{folder}/model.onnx", bfloat16))
        return np.asarray(loaded[0](inputs), np.float32)

    return run


def load_rabbet(path: str, bfloat16: bool) -> Callable:
    import rabbet as rb
    import rabbet.onnx

    model = rabbet.onnx.load(path)
    if bfloat16:
        model.autocast(rb.bfloat16)
    forward = rb.jit(model)
    return lambda inputs: forward(*inputs)


def load_onnxruntime(path: str, bfloat16: bool) -> Callable:
    """It has no bfloat16 mode on x86, and stays in float32."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs)))[0]


def load_openvino(path: str, bfloat16: bool) -> Callable:
    import openvino

    hints = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
    }
    request = openvino.Core().compile_model(path, "CPU", hints).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


INFER = {
    "rabbet": partial(from_file, load_rabbet),
    "onnxruntime": partial(from_file, load_onnxruntime),
    "openvino": partial(from_file, load_openvino),
}
