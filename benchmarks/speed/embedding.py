"""Embedding with the run's graph beside the same network in eager float32 PyTorch, and what bfloat16 changes."""

import json
import time

from measuring import folder_of_images, in_turns, ratios, report, run_to_use

_IMAGES, _EAGER_BATCH = 320, 32


def _images_a_second(way, run, paths):
    """Time `model.embed`, or `model.module` on pixels that are read in the same way. A first batch warms both up."""
    import numpy as np

    import lookalike
    from lookalike.api.opening import open_encoder
    from lookalike.data.views import read_pictures

    model, views = lookalike.load(run, device="cpu"), open_encoder(run, "cpu").views

    def eager(paths):
        import torch

        batches = read_pictures(views, paths, None)
        pixels = np.stack([views.evaluation_view(picture.reduced) for batch in batches for picture in batch])
        with torch.inference_mode():
            for batch in torch.from_numpy(pixels).split(_EAGER_BATCH):
                model.module(batch)

    embed = model.embed if way == "graph" else eager
    embed(paths[:_EAGER_BATCH])
    started, cpu_started = time.perf_counter(), time.process_time()
    embed(paths)
    print(f"  {way}: {len(paths) / (time.process_time() - cpu_started):.1f} images for each second of CPU", flush=True)
    return len(paths) / (time.perf_counter() - started)


def _scores(encoder, run, most_images):
    """Score the validation split: R@1 among other groups, the share whose nearest image has its group, and AUROC.

    The similarities of all pairs are returned first.
    """
    import numpy as np
    from sklearn.metrics import roc_auc_score

    import lookalike
    from lookalike.data.split_file import read_split
    from lookalike.evaluation.run_predictor import RunPredictor
    from lookalike.storage.run_folder import RunFolder

    cases = [case for case in read_split(run / "split.csv").cases if case.split == "val"][:most_images]
    labels, groups = (
        np.array([case.label for case in cases]),
        np.array([case.group or str(case.path) for case in cases]),
    )
    encoded = encoder.encode_all([case.input for case in cases])
    similarities = encoded.vectors @ encoded.vectors.T - 3 * np.eye(len(cases))
    has_partner = (groups[:, None] == groups).sum(axis=1) > 1
    answer = RunPredictor(RunFolder(run), encoder).answer(encoded, 0.9)
    present = [(number, name) for number, name in enumerate(answer.classes) if name in labels]
    return similarities, {
        "R@1": lookalike.score(encoded.vectors, labels, groups)["recall_at_1"],
        "same group first": (groups[similarities.argmax(axis=1)] == groups)[has_partner].mean(),
        "AUROC": np.mean([roc_auc_score(labels == name, answer.probabilities[:, number]) for number, name in present]),
    }


def measure(options, work):
    from lookalike.api.opening import open_encoder
    from lookalike.inference.encoder import Encoder
    from lookalike.inference.graph import GraphBackend

    run, paths = run_to_use(options, work), sorted(folder_of_images(options, work, _IMAGES).iterdir())
    results = in_turns({way: (_images_a_second, way, run, paths) for way in ("graph", "eager")}, options.repeats)
    for way, turns in results.items():
        report(f"{way}, images/s", [turn.value for turn in turns])
    report("times as fast as eager PyTorch", ratios(results["graph"], results["eager"]))

    chosen = open_encoder(run, "cpu").backend
    print(f"The graph runs in {chosen.precision}. Its trial: {json.dumps(chosen.stored.facts.get('bfloat16'))}")
    similarities = {}
    for precision in dict.fromkeys(("float32", chosen.precision.split()[0])):
        encoder = Encoder(GraphBackend(chosen.stored, chosen.description, precision))
        similarities[precision], scores = _scores(encoder, run, options.most_images)
        print(f"{precision}: {', '.join(f'{name} {100 * score:.2f}' for name, score in scores.items())}", flush=True)
    if "bfloat16" in similarities:
        changes = abs(similarities["bfloat16"] - similarities["float32"])
        print(f"A similarity changes by {changes.mean():.4f} on average, and by at most {changes.max():.4f}.")
