"""The options that determine how a row's boxes and names select regions."""

from dataclasses import dataclass
from enum import StrEnum
from numbers import Real

from compro_cli.errors import OptionError


class MissingMention(StrEnum):
    """What happens to a name that is not found in its image."""

    ERROR = "error"
    SKIP = "skip"
    FORCE = "force"


class BoxFormat(StrEnum):
    XYXY = "xyxy"
    XYWH = "xywh"
    CXCYWH = "cxcywh"


@dataclass(frozen=True, slots=True)
class RegionOptions:
    missing_mention: MissingMention = MissingMention.ERROR
    box_format: BoxFormat = BoxFormat.XYXY
    min_box_iou: float = 0.3

    def __post_init__(self) -> None:
        if not (isinstance(self.min_box_iou, Real) and 0 <= self.min_box_iou <= 1):
            raise OptionError(f"min_box_iou is {self.min_box_iou!r}; expected a number from 0 to 1")
