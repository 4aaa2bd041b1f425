"""Turning images into vectors, in the same way for evaluation, the gallery, predictions, explanations and the server.

The network sees every image separately. This module then applies the gate over a case's images and normalises the
result. A single image is treated as a case of one image.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, groupby, islice
from pathlib import Path
from typing import Self, cast

import numpy as np
from PIL import Image

from lookalike.cache.images import ImageCache
from lookalike.console import progress_bar, warn
from lookalike.data.cases import CaseFiles, CaseInput, Part, as_case_files
from lookalike.data.dataset import Dataset
from lookalike.data.planes import SeenCase, open_as_seen
from lookalike.data.views import Views, read_pictures
from lookalike.errors import Message
from lookalike.inference.backend import Backend, ImageOutputs
from lookalike.inference.description import Description, Subspaces
from lookalike.inference.encoded import Encoded, Parts
from lookalike.io.pictures import Picture, read_picture
from lookalike.io.reader import READER_VERSION, AnyImage, UnreadableImage, whole_image
from lookalike.storage.cache import Cache, key_of
from lookalike.storage.records import Records

_BATCHES_IN_A_FILE = 128
_IMAGES_POOLED_AT_ONCE = 8192

Selector = Callable[[list[Picture]], list[bool]]
"""A function that gets a batch of pictures that have been read, and says for each whether it needs an embedding."""


@dataclass(frozen=True)
class EncodedCase:
    """One case with its embedding, and the means to read its images again."""

    picture: Picture
    """The case's path and digest, together with its middle image and that image's size before it was shrunk."""
    encoded: Encoded
    contents: SeenCase
    gains: np.ndarray
    """(P, D): the case's vector is the sum of its images' raw embeddings, each multiplied by its row of gains."""
    read_images: Callable[[], Iterator[tuple[int, Image.Image]]]
    """A function that yields the number and the reduced pixels of each usable image again."""

    @property
    def parts(self) -> Parts:
        assert self.encoded.parts is not None
        return self.encoded.parts[0]


class Encoder:
    """Embeds images and cases with the network that a backend runs."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.views = backend, Views(backend.description.views)
        self._keeps_images = not backend.description.cases.whole

    @property
    def description(self) -> Description:
        return self.backend.description

    @property
    def subspaces(self) -> Subspaces:
        return self.backend.subspaces

    @property
    def identity(self) -> str:
        """A hash that is equal for two models that embed alike."""
        return self.backend.identity

    def with_image_embeddings(self) -> Self:
        """Return a copy of this encoder that also keeps each image's separate embedding, in `Parts.alone`.

        The encoder of a model of single images always keeps them, so this matters only for a model of cases.
        """
        other = copy.copy(self)
        other._keeps_images = True
        return other

    def run(self, images: Sequence[Image.Image], positions: bool = False) -> ImageOutputs:
        """Run the network on the evaluation views of images that `Views.reduce` has shrunk."""
        return self.backend.run(np.stack([self.views.evaluation_view(image) for image in images]), positions)

    def encode_outputs(self, outputs: ImageOutputs) -> Encoded:
        """Turn the network's raw outputs into a normalised embedding for each image."""
        return self._pool(outputs, np.arange(len(outputs.embeddings) + 1))[0]

    def encode_images(self, images: Sequence[Image.Image]) -> Encoded:
        """Embed each image separately. The images must have been shrunk by `Views.reduce`."""
        return self.encode_outputs(self.run(images))

    def encode_case(self, item: CaseInput) -> EncodedCase:
        """Embed one image or case. The images pass through the network in batches, and only their vectors are kept."""
        if not isinstance(item, CaseFiles):
            picture = read_picture(item, self.views)
            contents = SeenCase(as_case_files(item), [Part(picture.path, None, partial(whole_image, item))])
            encoded, gains = self._pool(self.run([picture.reduced]), np.arange(2))
            return EncodedCase(picture, encoded, contents, gains, lambda: iter([(0, picture.reduced)]))

        contents, used, tables, middle = open_as_seen(item, self.views.settings), list[int](), [], None

        def read_images() -> Iterator[tuple[int, Image.Image]]:
            return ((number, image) for number, image in enumerate(contents.reduced(self.views)) if image is not None)

        images, middle_number = read_images(), contents.stacks.cover(range(len(contents.parts)))
        while batch := dict(islice(images, self.backend.batch_size)):
            tables.append(self.run(list(batch.values())).as_table())
            used += batch
            for number, image in batch.items():
                if middle is None or number <= middle_number:
                    middle, full_size = image, contents.full_sizes[contents.parts[number]]
        assert middle is not None
        contents.warn_of_faults()
        outputs = ImageOutputs.from_tables(tables, self.subspaces.dim)
        encoded, gains = self._pool(outputs, np.array([0, len(used)]), contents.stacks.log_priors(used))
        names = [(part.path, part.place) for part in contents.parts]
        parts = Parts.of(item.path, names, used, outputs.embeddings * gains, self._alone(outputs), contents.stacks)
        all_gains = np.zeros_like(parts.vectors)
        all_gains[used] = gains
        picture = Picture(item.path, item.digest(), full_size, middle)
        return EncodedCase(picture, replace(encoded, parts=np.array([parts], object)), contents, all_gains, read_images)

    def encode_items(
        self, items: Sequence[CaseInput], skipped: dict[str, str] | None, select: Selector | None = None
    ) -> Iterator[tuple[list[Picture], Encoded]]:
        """Read and embed images and cases in their order, and yield the pictures and embeddings of each batch.

        If `skipped` is given, an unreadable item is recorded there with the reason, and otherwise it raises an error.
        Items that `select` rejects are left out, and rejected single images never reach the network.
        """
        select = select or (lambda batch: [True] * len(batch))
        for are_cases, consecutive_items in groupby(items, lambda item: isinstance(item, CaseFiles)):
            if not are_cases:
                # Single images are batched together, whereas a case of many images is embedded by itself.
                for batch in read_pictures(self.views, cast(list[AnyImage], list(consecutive_items)), skipped):
                    if selected := list(compress(batch, select(batch))):
                        yield selected, self.encode_images([picture.reduced for picture in selected])
                continue
            for case_files in consecutive_items:
                try:
                    case = self.encode_case(case_files)
                except UnreadableImage as error:
                    if skipped is None:
                        raise
                    skipped[str(case_files)] = error.reason
                else:
                    if any(select([case.picture])):
                        yield [case.picture], case.encoded

    def encode_files(self, paths: Sequence[CaseInput], skipped: dict[str, str] | None = None) -> Iterator[Encoded]:
        """Read and embed images and cases under a progress bar, and yield the embeddings of each batch."""
        with progress_bar("Embedding", len(paths)) as advance:
            for batch, encoded in self.encode_items(paths, skipped):
                yield encoded
                advance(len(batch))

    def embed_files(self, paths: Sequence[CaseInput], skipped: dict[str, str] | None = None) -> np.ndarray:
        """Read and embed images and cases, and return only their vectors (N, D)."""
        no_rows = np.empty((0, self.subspaces.dim), np.float32)
        return np.concatenate([no_rows, *(batch.vectors for batch in self.encode_files(paths, skipped))])

    def encode_all(self, paths: Sequence[CaseInput]) -> Encoded:
        """Read and embed images and cases, and return all their embeddings together."""
        if batches := list(self.encode_files(paths)):
            return Encoded.joining(batches)
        # A blank image is embedded only so that the empty arrays get the right numbers of columns.
        return self.encode_images([Image.new("RGB", (1, 1))])[:0]

    def embed_dataset(self, dataset: Dataset) -> np.ndarray:
        """Return a vector for each case of the data set. Unreadable cases are moved to `dataset.skipped`."""
        vectors = self.embed_files(dataset.inputs(), dataset.skipped)
        dataset.drop_skipped()
        return vectors

    def encode_rows(self, images: ImageCache, rows: np.ndarray, cache: Cache) -> Encoded:
        """Embed the cases at these rows of an image cache.

        The network's outputs are cached for each image, and are pooled into cases when they are read.
        """
        starts = np.concatenate([[0], np.cumsum(images.counts(rows))])
        settings = ["image outputs", self.identity, READER_VERSION, self.backend.precision]
        keys = (key_of(images.image_digests[number]) for number in images.numbers(rows))
        records = Records(cache, "embeddings", settings, keys)
        self._fill(records, images, rows, starts, cache)

        batches = []
        for places in _in_chunks(np.arange(len(rows)), starts, _IMAGES_POOLED_AT_ONCE):
            bounds = starts[places[0] : places[-1] + 2]
            stored = (np.frombuffer(records.read(place), np.float32) for place in range(bounds[0], bounds[-1]))
            outputs = ImageOutputs.from_tables(stored, self.subspaces.dim)
            batches.append(self._pool_rows(outputs, bounds - bounds[0], images, rows[places]))
        clips = {place: images.clips[row] for place, row in enumerate(rows.tolist()) if row in images.clips}
        encoded = Encoded.joining(batches)
        return self._with_every_frame(encoded, clips, cache) if clips else encoded

    def _row_runner(
        self, images: ImageCache, rows: np.ndarray, cache: Cache
    ) -> Callable[[np.ndarray], Iterator[ImageOutputs]]:
        """Return a function that takes any subset of `rows`, and yields the outputs for all their images in batches."""

        def run_rows(chosen_rows: np.ndarray) -> Iterator[ImageOutputs]:
            numbers = iter(images.numbers(chosen_rows).tolist())
            while batch := list(islice(numbers, self.backend.batch_size)):
                yield self.run([images.image(number) for number in batch])

        return run_rows

    def _fill(self, records: Records, images: ImageCache, rows: np.ndarray, starts: np.ndarray, cache: Cache) -> None:
        """Run the network on the cases whose outputs are not cached, and add those outputs to `records`.

        `starts` holds the index of each case's first record.
        """
        case_of_record = np.repeat(np.arange(len(rows)), np.diff(starts))
        if not len(missing := np.unique(case_of_record[records.missing()])):
            return
        run_rows = self._row_runner(images, rows[missing], cache)

        def make(places: np.ndarray) -> Iterator[tuple[bytes, str]]:
            tables = (outputs.as_table() for outputs in run_rows(rows[np.unique(case_of_record[places])]))
            for row, record in zip(rows[case_of_record[places]], chain.from_iterable(tables), strict=True):
                yield record.tobytes(), images.digests[row]
                advance(1)

        files = _in_chunks(missing, starts, _BATCHES_IN_A_FILE * self.backend.batch_size)
        gaps = [np.concatenate([np.arange(starts[case], starts[case + 1]) for case in cases]) for cases in files]
        with progress_bar(
            "Embedding" if self.description.head else "The untrained backbone", sum(map(len, gaps))
        ) as advance:
            records.fill(gaps, make)
        cache.make_room(0)

    def _with_every_frame(self, encoded: Encoded, clips: dict[int, CaseFiles], cache: Cache) -> Encoded:
        """Embed each multi-frame file again from all its frames, and put the result in its row of `encoded`.

        A cache of single images holds only one frame of such a file. `clips` maps rows of `encoded` to these files.
        """
        frames = ImageCache(list(clips.values()), self.views, cache)
        if frames.unreadable:
            names = [f"{Path(path).name} ({reason})" for path, reason in frames.unreadable.items()]
            problem = (
                f"Only one frame is used of each file that has too many unreadable frames ({len(names):,} in all)."
            )
            warn(Message(problem, names))
        if not (places := [place for place, clip in clips.items() if str(clip) not in frames.unreadable]):
            return encoded
        order = np.arange(len(encoded.vectors))
        order[places] = len(order) + np.arange(len(places))
        return Encoded.joining([encoded, self.encode_rows(frames, np.arange(len(places)), cache)])[order]

    def _pool(
        self, outputs: ImageOutputs, starts: np.ndarray, log_priors: np.ndarray | float = 0
    ) -> tuple[Encoded, np.ndarray]:
        """Pool images into cases, where case i has the images from `starts[i]` up to `starts[i + 1]`.

        `log_priors` (B,) is added to the gate's scores. Return the cases' embeddings, and the gains (B, D) by which
        each image's raw embedding is multiplied in the vector of its case.
        """
        firsts, case = starts[:-1], np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        scores = (outputs.gate_scores.astype(np.float64) + log_priors)[:, None]
        weights = np.exp(scores - np.maximum.reduceat(scores, firsts)[case])
        weights /= np.add.reduceat(weights, firsts)[case]
        raw = np.add.reduceat(weights * outputs.embeddings, firsts)
        appearances = np.add.reduceat(weights * outputs.appearances, firsts)
        scales = self.subspaces.normalising_scales(raw, self.subspaces.weights)
        encoded = Encoded((raw * scales).astype(np.float32), appearances.astype(np.float32))
        return encoded, (weights * scales[case]).astype(np.float32)

    def _pool_rows(self, outputs: ImageOutputs, starts: np.ndarray, images: ImageCache, rows: np.ndarray) -> Encoded:
        """Pool images into the cases at these rows of the image cache, and attach the `Parts` of each case."""
        encoded, gains = self._pool(outputs, starts, images.log_priors(rows))
        if not images.has_cases:
            return encoded
        vectors, alone, parts = outputs.embeddings * gains, self._alone(outputs), np.full(len(rows), None)
        for place, row in enumerate(rows.tolist()):
            if listing := images.listing(row):
                span = slice(starts[place], starts[place + 1])
                case_alone = None if alone is None else alone[span]
                parts[place] = Parts.of(
                    listing.path, listing.parts, listing.used, vectors[span], case_alone, listing.stacks
                )
        return replace(encoded, parts=parts)

    def _alone(self, outputs: ImageOutputs) -> np.ndarray | None:
        """Return each image's separate vector and appearance for `Parts.alone`, or None if they are not to be kept."""
        if not self._keeps_images:
            return None
        encoded = self.encode_outputs(outputs)
        return np.hstack([encoded.vectors, encoded.appearances])


def _in_chunks(cases: np.ndarray, starts: np.ndarray, images: int) -> list[np.ndarray]:
    """Split sorted case numbers into chunks of about `images` images each, without dividing a case.

    `starts` holds the number of each case's first image.
    """
    return np.split(cases, np.flatnonzero(np.diff(starts[cases] // images)) + 1)
