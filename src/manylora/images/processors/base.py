"""What every family's image processor has: its settings, and the two things that it computes."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, cast

import msgspec
import numpy as np
from PIL import Image

from manylora.errors import RequestError

Arrays = dict[str, np.ndarray]
Settings = dict[str, Any]
Size = tuple[int, int]
"""A width and a height, in Pillow's order."""
Colours = tuple[float, float, float]

Side = Annotated[int, msgspec.Meta(ge=1, le=16384)]
Small = Annotated[int, msgspec.Meta(ge=1, le=64)]
Resample = Annotated[int, msgspec.Meta(ge=0, le=5)]
_Level = Annotated[float, msgspec.Meta(ge=-1e3, le=1e3)]
_Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e3)]
# A union of these with one number, which files may give, crashes msgspec 0.23.
Mean = tuple[_Level, _Level, _Level]
Deviation = tuple[_Factor, _Factor, _Factor]

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Expansion(NamedTuple):
    """What an image's placeholder becomes."""

    text: str
    runs: list[list[int]]
    """For each input of the tower, the length of each run of tokens that its features replace."""
    pixels: int
    """How many pixels the tower gets."""

    @property
    def num_features(self) -> int:
        return sum(map(sum, self.runs))


class ImageProcessor(msgspec.Struct, frozen=True, kw_only=True):
    """Gives what transformers' processor gives, without importing torch.

    Settings have the names that they have there. Pixels stay bytes, and the engine applies
    `scale_and_shift`.
    """

    type_prefixes: ClassVar[tuple[str, ...]]
    """How `image_processor_type` begins in the files of this family."""
    fixed: ClassVar[tuple[str, ...]]
    """The settings that the tower's shape decides."""
    only_by_keyword: ClassVar[tuple[str, ...]] = ()
    """The settings that transformers' processor takes from its call, and never from its files."""

    image_token: str
    do_resize: bool = True
    resample: Resample = Image.Resampling.BICUBIC.value
    do_rescale: bool = True
    rescale_factor: _Factor = 1 / 255
    do_normalize: bool = True
    image_mean: Mean = (0.5, 0.5, 0.5)
    image_std: Deviation = (0.5, 0.5, 0.5)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Settings:
        """The settings that the model's config.json implies."""
        return {}

    @classmethod
    def flatten(cls, settings: Settings) -> Settings:
        """The same settings, with each nested or older spelling under its field's name."""
        return settings

    @property
    def placeholder(self) -> str:
        """The token that stands for an image until it is expanded."""
        return self.image_token

    @property
    def marker(self) -> str:
        """What the family's chat templates write for an image."""
        return self.placeholder

    def expand(self, size: Size) -> Expansion:
        raise NotImplementedError

    def prepare(self, image: Image.Image) -> list[Arrays]:
        """Each input of the tower for an RGB image. Most families make one."""
        raise NotImplementedError

    def scale_and_shift(self) -> tuple[Colours, Colours]:
        scale = np.full(3, self.rescale_factor if self.do_rescale else 1.0)
        shift = np.zeros(3)
        if self.do_normalize:
            scale /= self.image_std
            shift = (shift - self.image_mean) / self.image_std
        return cast(Colours, tuple(scale.tolist())), cast(Colours, tuple(shift.tolist()))

    def _resize(self, image: Image.Image, size: Size) -> Image.Image:
        if image.size == size:
            return image
        return image.resize(size, self.resample)


def whole_cells(size: Size, cell: int) -> Size:
    """The size of an image that is not resized, which must divide into cells."""
    width, height = size
    if width % cell or height % cell:
        raise RequestError(
            f"It is {width} by {height} pixels, but with do_resize off both sides must be "
            f"multiples of {cell}."
        )
    return size


def take_nested(settings: Settings, name: str, fields: Mapping[str, str]) -> Settings:
    """Replace an object among the settings with its members, under the given names."""
    flat = dict(settings)
    nested = flat.pop(name, {})
    if not isinstance(nested, dict):
        raise ValueError(f"{name} must be an object with {' or '.join(fields)}")
    for key, value in nested.items():
        if value is None:
            continue
        if key not in fields:
            raise ValueError(f"{name} has {key!r:.50}, but takes {' or '.join(fields)}")
        flat.setdefault(fields[key], value)
    return flat


def channels_first(image: Image.Image) -> np.ndarray:
    return np.stack([np.asarray(band) for band in image.split()])
