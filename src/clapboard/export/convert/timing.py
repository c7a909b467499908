"""Finds the one timing of an import's sources."""

from collections.abc import Mapping

from clapboard.dataset.sidecar.timing import compute_median_ages_ms
from clapboard.errors import ClapboardError
from clapboard.rig.timing import ImageTiming, Timing


def combine_timings(timings: Mapping[str, ImageTiming | None], declared_timing: Timing | None) -> ImageTiming | None:
    """Return the timing of a dataset made from `timings`, which has each episode's by its label.

    An episode that records none has `declared_timing`. Without that it counts as `arrival`, as most recorders give, and
    the result is None if no episode records a timing. Raises ClapboardError if the episodes differ.
    """
    recorded = {label: image_timing for label, image_timing in timings.items() if image_timing}
    labels_by_timing = {image_timing.timing: label for label, image_timing in recorded.items()}
    if len(labels_by_timing) > 1:
        raise ClapboardError(
            f"{labels_by_timing['exposure']} has exposure timing and {labels_by_timing['arrival']} has arrival timing, "
            "which one dataset cannot mix.",
            "Import them separately, or export one of them again with the other's --timing.",
        )
    if not recorded:
        return ImageTiming(declared_timing) if declared_timing else None
    ((timing, label),) = labels_by_timing.items()
    if declared_timing not in (None, timing):
        raise ClapboardError(f"{label} has {timing} timing, and import never resamples.", "Omit --timing.")
    unknown_label = next((other_label for other_label in timings if other_label not in recorded), None)
    if unknown_label and timing == "exposure" and declared_timing is None:
        raise ClapboardError(
            f"{label} has exposure timing. {unknown_label} does not record its timing, and most recorders give arrival "
            "timing, which one dataset cannot mix with it.",
            "Export the first again with --timing arrival. If both have exposure timing, add --timing exposure.",
        )
    return ImageTiming(timing, compute_median_ages_ms(entry.image_ages_ms for entry in recorded.values()))
