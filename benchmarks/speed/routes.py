"""The CPU time of the server's routes on a small and a large gallery: the first call, and the median of later calls."""

import statistics
import time
from pathlib import Path

from measuring import GALLERY_SIZES, run_to_use, with_gallery_of


def _requests(client, image):
    """Return the method, the address and any further arguments of a request for each route but those of masks."""
    first, second, *_ = client.post("/api/search", content=image).json()["neighbours"]
    case, upload = f"cases/{first['id']}", {"content": image}
    evidence = f"evidence?name={first['label']}"
    return [
        *(("GET", route, {}) for route in ("progress", "info", f"condition?text=label%3D{first['label']}", "scale")),
        *(("GET", f"cases{query}", {}) for query in ("", "?by=label", "?name=1", "?clusters=8")),
        *(("GET", f"{case}{part}", {}) for part in ("", "/preview", "/image", "/display", f"/{evidence}")),
        ("GET", f"{case}/search?per_class=3", {}),
        ("GET", f"{case}/explain/{second['id']}", {}),
        ("GET", "layout", {}),
        *(("POST", route, upload) for route in ("search?per_class=3", "predict", f"explain/{second['id']}")),
        *(("POST", route, upload) for route in (evidence, "view", "display")),
        ("POST", "labels", {"json": {"ids": [first["id"]], "label": ""}}),
        *(("GET", f"labels{part}", {}) for part in ("", "/edits", "/doubts", "/next", "/table")),
    ]


def measure(options, work):
    from fastapi.testclient import TestClient

    from lookalike.server.app import create_app
    from lookalike.server.serving import open_service

    run = run_to_use(options, work)
    for size in GALLERY_SIZES:
        copy, case = with_gallery_of(size, run, work)
        with TestClient(create_app(open_service(copy, edit=True), None), base_url="http://localhost") as client:
            for method, route, arguments in _requests(client, Path(case.path).read_bytes()):
                times = []
                for _ in range(1 + options.repeats):
                    started = time.process_time()
                    client.request(method, f"/api/{route}", **arguments).raise_for_status()
                    times.append(1000 * (time.process_time() - started))
                later = statistics.median(times[1:])
                print(f"{size:,} cases, {method} {route}: {times[0]:.0f} ms, and later {later:.0f} ms", flush=True)
