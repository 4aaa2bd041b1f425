"""The CPU time that `search` takes for each of many queries, beyond the time of reading and embedding them."""

import time

from measuring import folder_of_images, report, run_to_use

_QUERIES = 5000


def measure(options, work):
    import lookalike
    from lookalike.inference.encoder import Encoder

    model, encode_items = lookalike.load(run_to_use(options, work)), Encoder.encode_items
    paths, embedding = sorted(folder_of_images(options, work, _QUERIES).iterdir()), []

    def timed_batches(*arguments):
        """Add up the time of embedding within the search, since a separate `embed` would vary by more than the rest."""
        started = time.process_time()
        for batch in encode_items(*arguments):
            embedding.append(time.process_time() - started)
            yield batch
            started = time.process_time()

    model.search(paths[0])
    Encoder.encode_items = timed_batches
    try:
        started = time.process_time()
        model.search(paths)
        seconds = time.process_time() - started
    finally:
        Encoder.encode_items = encode_items
    report(f"{len(paths):,} queries, ms to embed each", [1000 * sum(embedding) / len(paths)])
    report("ms for each beyond that", [1000 * (seconds - sum(embedding)) / len(paths)])
