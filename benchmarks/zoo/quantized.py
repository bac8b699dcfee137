"""Quantise the zoo's models with ONNX Runtime's own tool, and race that runtime on the files.

python benchmarks/zoo/quantized.py bert resnet50

Distances are between outputs, relative to the norm of the float model's.
"""

import argparse
import statistics
import tempfile
import time

import models
import numpy as np
import runners  # before ONNX Runtime, whose telemetry it turns off


def quantized_files(folder, inputs):
    """By the tool's two defaults, with the inputs as the calibration."""
    import onnx
    from onnxruntime import quantization

    source = f"{folder}/model.onnx"
    batches = [dict(zip([x.name for x in onnx.load(source).graph.input], inputs))]

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return batches.pop() if batches else None

    files = {kind: f"{folder}/{kind}.onnx" for kind in ("dynamic", "static")}
    quantization.quantize_dynamic(source, files["dynamic"])
    quantization.quantize_static(source, files["static"], Calibration())
    return {"float32": source} | files


def measured(load, path, inputs, seconds):
    """The output, and the median time of a call."""
    run = load(path, bfloat16=False)
    output, times, end = np.array(run(inputs)), [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return output, statistics.median(times)


def race(name, folder, seconds):
    model, tensors = models.build(models.ALL[name], False, dropout=False)
    runners.export(model, tensors, folder)
    inputs, exact = [x.numpy() for x in tensors], None
    for kind, path in quantized_files(folder, inputs).items():
        theirs, their_time = measured(runners.load_onnxruntime, path, inputs, seconds)
        ours, our_time = measured(runners.load_rabbet, path, inputs, seconds)
        exact = theirs if exact is None else exact
        apart, lost = (np.linalg.norm(y - theirs) / np.linalg.norm(exact) for y in (ours, exact))
        print(
            f"{name:10}{kind:8} rabbet {our_time * 1e3:7.2f} ms  onnxruntime "
            f"{their_time * 1e3:7.2f} ms  {their_time / our_time:5.2f}x  "
            f"apart {apart:.2g}  quantisation {lost:.2g}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["bert"])
    parser.add_argument("--seconds", type=float, default=2.0)
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            race(name, folder, args.seconds)
