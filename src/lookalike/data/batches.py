"""Reading many image files, a batch at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice

from lookalike.data.images.held import AnyImage
from lookalike.data.images.pictures import Picture, in_parallel, read_picture
from lookalike.data.images.reader import UnreadableImage
from lookalike.data.views import Views

# A CPU is quickest with batches that stay in its caches.
_PIXELS_IN_A_BATCH, _PIXELS_IN_A_GPU_BATCH = 300_000, 6_000_000


def batch_size_for(views: Views, on_gpu: bool = False) -> int:
    """How many images to pass through a network at once, outside a training step."""
    return max(4, (_PIXELS_IN_A_GPU_BATCH if on_gpu else _PIXELS_IN_A_BATCH) // (views.height * views.width))


def read_pictures(views: Views, paths: Sequence[AnyImage], skipped: dict[str, str] | None) -> Iterator[list[Picture]]:
    """An unreadable file is an error, unless `skipped` is there to note it in, and derived objects too."""

    def read(path: AnyImage) -> Picture | UnreadableImage:
        try:
            picture = read_picture(path, views)
        except UnreadableImage as error:
            return error
        return UnreadableImage(picture.path, picture.derived) if picture.derived and skipped is not None else picture

    def readable() -> Iterator[Picture]:
        for path, result in zip(paths, in_parallel(read, paths), strict=True):
            if isinstance(result, Picture):
                yield result
            elif skipped is None:
                raise result
            else:
                skipped[str(path)] = result.reason

    pictures = readable()
    while batch := list(islice(pictures, batch_size_for(views))):
        yield batch
