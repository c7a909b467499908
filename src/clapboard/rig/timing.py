"""How the images of a row are timed against its state and action. Export stores it, and a rollout reproduces it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# exposure: each image is paired with the state at its exposure.
# arrival: each image is as old as the newest one that a live reader has, on average.
Timing = Literal["exposure", "arrival"]


@dataclass(frozen=True)
class ImageTiming:
    """A timing, with the image ages that it gave in a dataset."""

    timing: Timing = "exposure"
    # By camera key, the time from an exposure to the row that shows it. With `arrival`, the age of a camera without an
    # entry is measured. It is empty with `exposure`.
    image_ages_ms: Mapping[str, float] = field(default_factory=dict)
