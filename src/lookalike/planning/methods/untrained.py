"""The backbone as it is, whitened for the data. It needs no labels, and takes no step."""

from lookalike.planning.methods import single
from lookalike.planning.methods.base import Method
from lookalike.planning.options import UNTRAINED

METHOD = Method(
    name=UNTRAINED,
    parts=single.METHOD.parts
    | {
        "head": {"name": "average", "bias": False},
        "backbone": {"stage": 0, "neck": 0, "token_share": 1},
        "embedding": {"dim": 384, "appearance": 0.65},
        "views": {"colour_jitter": 0.1},
        "hardware": {"precision": "float32"},
    },
    default=single.METHOD.default,
    paper={},
)
