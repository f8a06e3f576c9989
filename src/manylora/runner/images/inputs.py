"""What images add to a step's input: their features, their positions and their mask."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manylora.errors import RequestError
from manylora.kernels.interface import Spans
from manylora.kernels.table import Resident
from manylora.layers import Attention
from manylora.layers.batch import ImageFeatures
from manylora.models.towers.tower import Tower
from manylora.protocol import ImageSupport, PromptImage, Request
from manylora.runner.backends.interface import StepImages
from manylora.runner.copies import upload
from manylora.runner.images.encoder import Encoder, WantedImage
from manylora.scheduler.plan import ImageRules, Plan, PlannedImage
from manylora.weights.context import LoadContext


class _Placement(NamedTuple):
    """Where the part of an image that a step computes lies in the flat batch."""

    wanted: WantedImage
    tokens: np.ndarray
    features: slice
    """Which of the image's features those tokens take."""
    later_tokens: slice
    """The sequence's tokens in this step that come after the image."""


class ImageInputs:
    def __init__(
        self,
        tower: Tower,
        decoder: nn.Module,
        encoder: Encoder,
        rules: ImageRules,
        support: ImageSupport,
        context: LoadContext,
        resident: Callable[[str], Resident],
    ) -> None:
        self._resident = resident
        self.encoder = encoder
        self._tower = tower
        self._rules = rules
        self._support = support
        self._context = context
        if rules.grid_merge:
            self._rotary = _rotary_table(decoder)
            self._axes = upload(tower.rotary_axes(self._rotary.shape[2]), context.device)

    def check(self, request: Request) -> None:
        """Raise RequestError unless the images fit the tower, its memory and the prompt."""
        end = 0
        for image in request.images:
            count = self._tower.count_features(image.arrays)
            if count > self._support.max_tokens:
                raise RequestError(
                    f"An image has {count:,} tokens, and the engine has room for "
                    f"{self._support.max_tokens:,}. Shrink it, or raise --max-image-tokens."
                )
            bounds = np.ravel(image.ranges)
            is_one_run = self._rules.two_way or self._rules.grid_merge
            if count != image.num_features or (is_one_run and len(image.ranges) > 1):
                raise RequestError(
                    f"An image has {count:,} features, which its {image.num_features:,} "
                    "placeholders in the prompt do not match."
                )
            in_prompt = image.stop <= len(request.token_ids) - request.generated
            if image.start < end or (np.diff(bounds) < 0).any() or not in_prompt:
                raise RequestError("The images' placeholders must lie in the prompt, in order.")
            end = image.stop
        if not self._rules.fit_in_step(request.images):
            raise RequestError(
                f"An input's images may have {self._rules.step_features:,} tokens in all. Send "
                "fewer or smaller ones, or raise --max-image-tokens."
            )

    def prepare(self, plan: Plan, spans: Spans) -> tuple[Spans, StepImages | None]:
        """Launch the tower if need be. Return the spans as images change them, and the rest."""
        early = plan.early_encoding
        if early:
            self.encoder.advance(self._wanted(early.planned, early.digest), early.share)
        if self._rules.grid_merge and plan.rotary_shifts:
            shifts = [plan.rotary_shifts.get(row, 0) for row in plan.rows.tolist()]
            spans = replace(spans, rotary_shifts=np.array(shifts))
        placements = [
            _place(self._wanted(planned, _digest_of(planned, plan)), planned.row, spans)
            for planned in plan.images
        ]
        # A span may hold only the text between two tiles of an image.
        placements = [placement for placement in placements if len(placement.tokens)]
        if not placements:
            return spans, None

        features = self._features(placements)
        angles = None
        if self._rules.grid_merge:
            angles = self._angles(placements, spans)
            spans = spans.rotated_by_token()
        if self._rules.two_way:
            last_keys = spans.positions.copy()
            for placement in placements:
                last_keys[placement.tokens] = last_keys[placement.tokens[-1]]
            spans = replace(spans, last_keys=last_keys)
        return spans, StepImages(features, angles)

    def without_known_pixels(self, plan: Plan) -> Plan:
        """Return the plan as other ranks need it: a large image is in the plans of many steps."""
        images = []
        for planned in plan.images:
            is_known = self.encoder.has_features(self._wanted(planned, _digest_of(planned, plan)))
            images.append(_without_pixels(planned) if is_known else planned)
        early = plan.early_encoding
        if early:
            wanted = self._wanted(early.planned, early.digest)
            if self.encoder.has_features(wanted) or self.encoder.has_begun(wanted):
                early = early._replace(planned=_without_pixels(early.planned))
        return replace(plan, images=images, early_encoding=early)

    def _wanted(self, planned: PlannedImage, digest: str | None) -> WantedImage:
        return WantedImage(planned.image, planned.owner, self._resident(digest) if digest else None)

    def _features(self, placements: list[_Placement]) -> ImageFeatures:
        tower = self._tower
        device = self._context.device
        indices = np.concatenate([placement.tokens for placement in placements])
        shape = (len(indices), tower.depth * tower.width)
        values = torch.empty(shape, dtype=self._context.dtype, device=device)
        targets = values.split([len(placement.tokens) for placement in placements])
        for index, features in self.encoder.encode([each.wanted for each in placements]):
            targets[index].copy_(features[placements[index].features])
        return ImageFeatures(upload(indices, device), values.unflatten(1, (tower.depth, -1)))

    def _angles(self, placements: list[_Placement], spans: Spans) -> Tensor:
        """Return the step's rotary table under M-RoPE, which gives tokens a time, row and column.

        They are equal for text. In an image, all three count from the image's first position.
        """
        positions = np.repeat(spans.rotary_positions[:, None], 3, axis=1)
        for placement in placements:
            image = placement.wanted.image
            _, columns = self._rules.grid(image)
            cells = np.arange(image.num_features)[placement.features]
            first = positions[placement.tokens[0], 0] - cells[0]
            offsets = np.column_stack([np.zeros_like(cells), cells // columns, cells % columns])
            positions[placement.tokens] = first + offsets
            positions[placement.later_tokens] += self._rules.rotary_shift(image)
        by_pair = upload(positions, self._context.device).index_select(1, self._axes)
        return self._rotary.gather(0, by_pair[:, None].expand(-1, 2, -1))


def example_images(tower: Tower, decoder: nn.Module, context: LoadContext) -> StepImages:
    """Return the images of a step of one token, for their shapes and types."""
    indices = torch.zeros(1, dtype=torch.int64, device=context.device)
    values = torch.zeros(1, tower.depth, tower.width, dtype=context.dtype, device=context.device)
    angles = _rotary_table(decoder)[:1] if tower.grid_merge else None
    return StepImages(ImageFeatures(indices, values), angles)


def _rotary_table(decoder: nn.Module) -> Tensor:
    attention = next(layer for layer in decoder.modules() if isinstance(layer, Attention))
    assert attention.weights.rotary is not None
    return attention.weights.rotary


def _digest_of(planned: PlannedImage, plan: Plan) -> str | None:
    span = np.argmax(plan.rows == planned.row)
    return next(digest for digest, stop in plan.groups if span < stop)


def _without_pixels(planned: PlannedImage) -> PlannedImage:
    arrays = {name: each for name, each in planned.image.arrays.items() if name != "pixel_values"}
    return planned._replace(image=replace(planned.image, arrays=arrays))


def _place(wanted: WantedImage, row: int, spans: Spans) -> _Placement:
    span = np.argmax(spans.rows == row)
    start = int(spans.starts[span])
    offset = int(spans.bounds[span]) - start  # from a position to its token of the flat batch
    end = int(spans.bounds[span + 1])
    positions = _feature_positions(wanted.image)
    features = slice(*np.searchsorted(positions, [start, end - offset]).tolist())
    return _Placement(
        wanted=wanted,
        tokens=positions[features] + offset,
        features=features,
        later_tokens=slice(wanted.image.stop + offset, end),
    )


def _feature_positions(image: PromptImage) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in image.ranges])
