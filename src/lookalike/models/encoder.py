"""The one way from images to vectors, for validation, evaluation, the gallery, explanations and the server alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice, repeat
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load, save
from torch import Tensor

from lookalike.console import progress_bar, warn
from lookalike.data.batches import batch_size_for, read_pictures
from lookalike.data.cache.cases import CaseCache
from lookalike.data.cache.images import ImageCache
from lookalike.data.cases.contents import Contents, contents_of
from lookalike.data.cases.stack import Item, Stack
from lookalike.data.dataset import Dataset
from lookalike.data.images.held import AnyImage
from lookalike.data.images.pictures import Picture
from lookalike.data.images.reader import READER_VERSION, UnreadableImage
from lookalike.errors import Message
from lookalike.inference.description import Description
from lookalike.inference.subspaces import Subspaces
from lookalike.models.case_features import CaseFeatures, features_of
from lookalike.models.devices import Precision, Runtime
from lookalike.models.encoded import Encoded, Parts
from lookalike.models.feature_cache import FeatureCache, plain_views
from lookalike.models.frozen_stages import fingerprint
from lookalike.models.network import Network
from lookalike.models.trainable_stages import Output
from lookalike.storage.cache import Cache, key_of
from lookalike.storage.records import Records

_BATCHES_IN_A_FILE = 128


@dataclass(frozen=True)
class EncodedCase:
    picture: Picture
    """With its middle image."""
    encoded: Encoded
    contents: Contents
    gains: np.ndarray
    """(P, D): by which each image's raw embedding is multiplied on its way into the case's."""

    @property
    def parts(self) -> Parts:
        assert self.encoded.parts is not None
        return self.encoded.parts[0]


class Encoder:
    """A network in evaluation mode. All its methods end in `output`."""

    def __init__(self, network: Network, precision: Precision = "float32", per_image: bool = False) -> None:
        """`precision` is that of the trainable stages. The frozen ones always run in float32 here.

        With `per_image` a model of cases also gives `Parts.alone`, as a model of single images always does.
        """
        self._keeps_images = per_image or not network.description.cases.whole
        self.network, self.views = network, network.views
        self.runtime = Runtime(network.device, precision)

    @property
    def description(self) -> Description:
        return self.network.description

    @property
    def subspaces(self) -> Subspaces:
        return self.network.subspaces

    @cached_property
    def identity(self) -> str:
        """Equal for two networks that embed alike."""
        views, subspaces = self.views.settings, self.network.subspaces
        facts = views.image_size, views.evaluation, subspaces.sizes, subspaces.weights, *(views.window or ())
        return fingerprint(self.network, *facts)

    @torch.no_grad()
    def frozen_features(self, images: Sequence[Image.Image]) -> Tensor:
        """(B, C, h, w) or (B, tokens, C), for the evaluation views of images that `Views.reduce` has shrunk."""
        pixels = np.stack([self.views.evaluation_view(image) for image in images])
        with self.runtime.exact().autocast():
            return self.network.frozen(self.runtime.send(pixels))

    @torch.no_grad()
    def output(self, frozen_features: Tensor) -> Output:
        with self.runtime.autocast():
            return self.network.eval().output(frozen_features)

    def encode(self, frozen_features: Tensor) -> Encoded:
        output = self.output(frozen_features)
        vectors, appearances = output.joined(self.network.subspaces.weights), self._appearances(output, frozen_features)
        return Encoded(vectors.cpu().numpy(), appearances.cpu().numpy())

    def outputs(self, features: FeatureCache, rows: np.ndarray) -> Iterator[Output]:
        """Of images or cases, a few at a time."""
        if isinstance(features, CaseFeatures):
            return (self._of_case(features.of_case(row))[0] for row in rows.tolist())
        return map(self.output, features.batches(rows))

    def encode_case(self, stack: Stack) -> EncodedCase:
        """Its images stream through, so only a vector of each is held."""
        contents, used, pictures = contents_of(stack), [], list[Image.Image]()

        def images() -> Iterator[Image.Image]:
            for number, image in enumerate(contents.reduced(self.views)):
                if image is not None:
                    used.append(number)
                    pictures[:] = [image] if 2 * number <= len(contents.parts) or not pictures else pictures
                    yield image

        stream, size = images(), batch_size_for(self.views, self.runtime.is_cuda)
        vector, appearance, raws, gains, alone = self._summed(
            map(self.frozen_features, iter(lambda: list(islice(stream, size)), []))
        )
        contents.warn_of_faults()
        names = [(part.path, part.place) for part in contents.parts]
        parts = Parts.of(stack.path, names, used, raws * gains, alone if self._keeps_images else None)
        whole = Parts.of(stack.path, names, used, gains)
        picture = Picture(stack.path, stack.digest(), pictures[0].size, pictures[0])
        return EncodedCase(picture, Encoded.of_case(vector, appearance, parts), contents, whole.vectors)

    @torch.no_grad()
    def _of_case(self, batches: Iterable[Tensor]) -> tuple[Output, Output, Tensor]:
        """The case's output, that of its images, and their appearances."""
        found = [(own := self.output(batch), self._appearances(own, batch)) for batch in batches]
        raw, feature = (torch.cat([getattr(own, name) for own, _ in found]) for name in ("raw", "feature"))
        images = Output.of(raw, self.network.subspaces.sizes, feature, None)
        return self.network.trainable.of_cases(images, len(raw)), images, torch.cat([own for _, own in found])

    @torch.no_grad()
    def _summed(self, batches: Iterable[Tensor]) -> list[np.ndarray]:
        """A case's vector and appearance; its images' raw embeddings (P, D), their gains, and `Parts.alone`."""
        (case, images, appearances), subspaces = self._of_case(batches), self.network.subspaces
        weights = self.network.trainable.image_weights(images.feature[None])[0]
        lengths = torch.stack([part.norm() for part in case.raw.split(subspaces.sizes, dim=1)]).clamp(min=1e-12).cpu()
        scales = (torch.tensor(subspaces.weights).sqrt() / lengths).repeat_interleave(torch.tensor(subspaces.sizes))
        found = case.joined(subspaces.weights)[0], weights @ appearances, images.raw, weights.cpu()[:, None] * scales
        alone = torch.cat([images.joined(subspaces.weights), appearances], dim=1)
        return [one.cpu().numpy() for one in (*found, alone)]

    def _appearances(self, output: Output, frozen_features: Tensor) -> Tensor:
        if output.middle_mean is not None and (self.network.frozen.is_empty or self.network.has_channels_last):
            appearances = output.middle_mean
        elif self.network.frozen.is_empty:
            appearances = output.feature
        elif self.network.has_channels_last and self.network.description.backbone.by_blocks:
            # The galleries of a model of 0.1.0, which is never `by_blocks`, hold the mean over the other axes.
            appearances = frozen_features.float().mean(dim=(1, 2))
        else:
            appearances = frozen_features.float().mean(dim=(2, 3) if frozen_features.ndim == 4 else 1)
        return appearances

    def encode_images(self, images: Sequence[Image.Image]) -> Encoded:
        return self.encode(self.frozen_features(images))

    def encode_files(self, paths: Sequence[Item], skipped: dict[str, str] | None = None) -> Iterator[Encoded]:
        """A batch at a time. An unreadable file is an error, unless `skipped` is there to note it in."""
        with progress_bar("Embedding", len(paths)) as advance:
            for batch, encoded in self.encode_items(paths, skipped):
                yield encoded
                advance(len(batch))

    def encode_items(
        self, items: Sequence[Item], skipped: dict[str, str] | None
    ) -> Iterator[tuple[list[Picture], Encoded]]:
        """As `read_items`, with every batch encoded."""
        for batch, of_case in self.read_items(items, skipped):
            yield batch, of_case or self.encode_images([picture.reduced for picture in batch])

    def read_items(
        self, items: Sequence[Item], skipped: dict[str, str] | None
    ) -> Iterator[tuple[list[Picture], Encoded | None]]:
        """In their order. A case comes alone and encoded, since its images are not kept."""
        for are_cases, own in groupby(items, lambda item: isinstance(item, Stack)):
            if not are_cases:
                yield from zip(read_pictures(self.views, cast(list[AnyImage], list(own)), skipped), repeat(None))
                continue
            for stack in cast(Iterator[Stack], own):
                try:
                    case = self.encode_case(stack)
                except UnreadableImage as error:
                    if skipped is None:
                        raise
                    skipped[str(stack)] = error.reason
                else:
                    yield [case.picture], case.encoded

    def embed_files(self, paths: Sequence[Item], skipped: dict[str, str] | None = None) -> np.ndarray:
        """The vectors alone: (N, D)."""
        none = np.empty((0, sum(self.network.subspaces.sizes)), np.float32)
        return np.concatenate([none, *(batch.vectors for batch in self.encode_files(paths, skipped))])

    def encode_all(self, paths: Sequence[Item], skipped: dict[str, str] | None = None) -> Encoded:
        if batches := list(self.encode_files(paths, skipped)):
            return Encoded.joining(batches)
        return self.encode_images([Image.new("RGB", (1, 1))])[:0]  # No rows, of the right widths.

    def embed_dataset(self, dataset: Dataset) -> np.ndarray:
        """A row for each sample. Unreadable ones move to `dataset.skipped`."""
        vectors = self.embed_files(dataset.items(), dataset.skipped)
        dataset.drop_skipped()
        return vectors

    def cached_features(self, images: ImageCache, rows: np.ndarray, cache: Cache) -> FeatureCache:
        features = features_of(images, self.network.frozen, self.runtime.exact(), cache)
        features.store(plain_views(rows), "Features")
        return features

    def encode_rows(self, images: ImageCache, rows: np.ndarray, cache: Cache) -> Encoded:
        """Some of a data set's images, through the caches."""
        if isinstance(images, CaseCache):
            return self._encode_cases(images, rows, cache)
        keys = (key_of(images.digests[row]) for row in rows)
        records = Records(cache, "embeddings", [self.identity, READER_VERSION, self.runtime.precision], keys)
        self._fill(records, images, rows, cache)
        table = np.stack([np.frombuffer(records.read(place), np.float32) for place in range(len(rows))])
        encoded = Encoded(*(part.copy() for part in np.hsplit(table, [sum(self.network.subspaces.sizes)])))
        clips = {place: images.clips[row] for place, row in enumerate(rows.tolist()) if row in images.clips}
        if not clips:
            return encoded
        return self._with_every_frame(encoded, clips, CaseCache(list(clips.values()), images.views, cache), cache)

    def _with_every_frame(self, encoded: Encoded, clips: dict[int, Stack], cases: CaseCache, cache: Cache) -> Encoded:
        """Replace the rows of multi-frame files, of which a cache of single images holds only one frame."""
        if cases.unreadable:
            names = [f"{Path(path).name} ({reason})" for path, reason in cases.unreadable.items()]
            warn(Message(f"{len(names):,} files have lost too many frames, so only one frame of each is used.", names))
        if not (places := [place for place, clip in clips.items() if str(clip) not in cases.unreadable]):
            return encoded
        order = np.arange(len(encoded.vectors))
        order[places] = len(order) + np.arange(len(places))
        return Encoded.joining([encoded, self._encode_cases(cases, np.arange(len(places)), cache)])[order]

    def _encode_cases(self, cases: CaseCache, rows: np.ndarray, cache: Cache) -> Encoded:
        keys = (key_of(*cases.images.digests[slice(*cases.starts[row : row + 2])]) for row in rows)
        content = "cases and their images" if self._keeps_images else "cases"
        records = Records(cache, "embeddings", [self.identity, READER_VERSION, self.runtime.precision, content], keys)
        self._fill(records, cases, rows, cache)
        found = []
        for place, row in enumerate(rows.tolist()):
            own, listing = load(records.read(place)), cases.listings[row]
            parts = Parts.of(cases.paths[row], listing.parts, listing.used, own["parts"], own.get("alone"))
            found.append(Encoded.of_case(own["vector"], own["appearance"], parts))
        return Encoded.joining(found)

    def _fill(self, records: Records, images: ImageCache, rows: np.ndarray, cache: Cache) -> None:
        """Embed those of `rows` that have no record yet."""
        if not len(missing := records.missing()):
            return
        features = self.cached_features(images, rows[missing], cache)

        def make(places: np.ndarray) -> Iterator[tuple[bytes, str]]:
            for row, record in zip(rows[places], self._records_of(features, rows[places]), strict=True):
                yield record, images.digests[row]
                advance(1)

        rows_in_a_batch = 1 if isinstance(features, CaseFeatures) else features.batch_size
        title = "Embedding" if self.network.description.head else "The untrained backbone"
        with progress_bar(title, len(missing)) as advance:
            records.fill(records.gaps(_BATCHES_IN_A_FILE * rows_in_a_batch), make)
        cache.make_room(0)

    def _records_of(self, features: FeatureCache, rows: np.ndarray) -> Iterator[bytes]:
        if isinstance(features, CaseFeatures):
            for row in rows.tolist():
                vector, appearance, raws, gains, alone = self._summed(features.of_case(row))
                arrays = {"vector": vector, "appearance": appearance, "parts": raws * gains}
                yield save(arrays | ({"alone": alone} if self._keeps_images else {}))
        else:
            for encoded in map(self.encode, features.batches(rows)):
                yield from (row.tobytes() for row in np.hstack([encoded.vectors, encoded.appearances]))
