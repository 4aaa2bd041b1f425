"""The speed of other ways to run the default backbone's frozen stages, and how much each changes the features."""

import os
import time
import warnings

from measuring import report


def _ways(frozen, pixels, work):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import torch

    def exported():
        torch.onnx.export(frozen, (pixels,), work / "frozen.onnx", input_names=["pixels"], verbose=False)
        session = onnxruntime.InferenceSession(work / "frozen.onnx")
        return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])

    return {
        "as it is": lambda: frozen,
        "int8": lambda: torch.ao.quantization.quantize_dynamic(frozen, {torch.nn.Linear}),
        "ONNX Runtime": exported,
        "torch.compile": lambda: torch.compile(frozen),
    }


def measure(options, work):
    import numpy as np
    import torch

    from lookalike.config.plan import resolve_model
    from lookalike.config.request import make_request
    from lookalike.config.rules import DataSummary
    from lookalike.io.pictures import read_picture
    from lookalike.networks.building import build_network
    from lookalike.networks.devices import choose_runtime

    warnings.simplefilter("ignore")
    config = make_request({"data": {"source": str(work)}, "views": {"image_size": "112x154"}})
    plan = resolve_model(config, DataSummary(1, 1, 1, ["a", "b"], np.ones((3, 2), int)), choose_runtime("cpu"))
    network = build_network(plan.network, plan.find_backbone().weights)
    views, paths = network.views, sorted((options.data / "ham10000/images").iterdir())[:32]
    pixels = torch.stack([torch.tensor(views.evaluation_view(read_picture(path, views).reduced)) for path in paths])
    expected = network.frozen(pixels)
    for name, prepare in _ways(network.frozen, pixels, work).items():
        started, rates = time.perf_counter(), []
        way = prepare()
        error = (way(pixels) - expected).norm() / expected.norm()
        print(f"{name}: ready after {time.perf_counter() - started:.0f} s, with a relative error of {error:.1e}")
        for _ in range(2 * options.repeats):
            started = time.perf_counter()
            way(pixels)
            rates.append(len(pixels) / (time.perf_counter() - started))
        report(f"{name}, images/s", rates)
