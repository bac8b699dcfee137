"""A step written with a Module and an optimizer, beside the race's functional form of it.

    python benchmarks/modules.py

Short bursts of the two alternate, so that noise hits both alike.
"""

import statistics
import time
from collections.abc import Callable

import contenders
import workloads

import rabbet as rb
from rabbet import nn, optim


def module_step(work: workloads.Workload) -> Callable[[], float]:
    layers = {}
    for name in dict.fromkeys(key.split(".")[0] for key in work.params):
        weight, bias = work.params[f"{name}.w"], work.params[f"{name}.b"]
        layers[name] = nn.Linear(*weight.shape)
        layers[name].load_state_dict({"weight": weight.T, "bias": bias})
    model, operations = nn.ModuleDict(layers), contenders.Rabbet()
    adam, batch = optim.Adam(model, lr=contenders.RATE), rb.tree.map(rb.asarray, work.batch)
    operations.linear = lambda x, layer, _: layer(x)
    named = {key: model[key.split(".")[0]] for key in work.params}

    @rb.jit
    def step(batch: dict[str, rb.Array]) -> rb.Array:
        loss, grads = rb.value_and_grad(lambda _: work.loss(operations, named, batch))(model)
        adam.step(grads)
        return loss

    return lambda: float(step(batch))


def burst(step: Callable[[], float]) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    for name in ("tiny_mlp", "mlp", "vae"):
        work = workloads.ALL[name]()
        module, functional = module_step(work), contenders.Rabbet().trainer(work)[0]
        assert abs(module() / functional() - 1) < 1e-4, "the two forms differ"
        ratio = statistics.median(burst(module) / burst(functional) for _ in range(19))
        print(f"{name}: the Module takes {ratio:.2f}x the time")


if __name__ == "__main__":
    main()
