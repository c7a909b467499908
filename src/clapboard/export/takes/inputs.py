"""The options and edits that decide a recording's takes: selecting the current ones, and storing and restoring them."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from clapboard.dataset.sidecar.model import EpisodeSettings, RecordingInfo
from clapboard.episodes.annotations.file_reader import RowLocation
from clapboard.episodes.annotations.model import AnnotatedSubtask, Annotation, Boundary
from clapboard.episodes.annotations.parser import load_annotations
from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
from clapboard.export.settings import ExportSettings
from clapboard.export.takes.recordings import InputRecording, restore_corrections


@dataclass(frozen=True)
class TakeInputs:
    """Everything besides the recording and its alignment that decides which takes become episodes."""

    segmentation: SegmentationSettings
    acceptance: AcceptanceRules
    corrections: Corrections
    # The rows of the annotation file that apply to the recording, or None without such a file.
    annotations: tuple[Annotation, ...] | None = None
    # Whether this export read `annotations` from their file. Rows from the sidecar may be outdated, and edit nothing.
    has_annotation_file: bool = field(default=False, compare=False)

    def dump_segmentation(self) -> dict[str, Any]:
        """Return the segmentation options that are set, with the name of the annotation file instead of its path."""
        options = {key: value for key, value in vars(self.segmentation).items() if key != "corrections"}
        options["annotations"] = self.segmentation.annotations and self.segmentation.annotations.name
        return {key: value for key, value in options.items() if value is not None}

    def dump_acceptance(self) -> dict[str, Any]:
        """Return the acceptance rules as JSON."""
        filters = {key: list(patterns) for key, patterns in self.acceptance.metadata_filters.items()}
        return asdict(self.acceptance) | {"metadata_filters": filters}

    def dump_corrections(self) -> dict[str, Any] | None:
        """Return the corrections as JSON, or None if the recording has no corrections file."""
        if self.corrections == Corrections():
            return None
        return self.corrections.model_dump(mode="json", by_alias=True, exclude_none=True)

    def dump_annotations(self) -> list[dict[str, Any]] | None:
        """Return the annotation rows as JSON, without the path of their file and the name of their recording."""
        if self.annotations is None:
            return None
        return list(map(_dump_annotation, self.annotations))


def restore_take_inputs(settings: EpisodeSettings, info: RecordingInfo) -> TakeInputs:
    """Return the inputs that the sidecar stores in `settings` and `info`."""
    options, annotations = dict(settings.segmentation), None
    if file_name := options.get("annotations"):
        options["annotations"] = path = Path(file_name)
        rows = enumerate(info.annotations or (), 1)
        annotations = tuple(_restore_annotation(row, RowLocation(path, number)) for number, row in rows)
    filters = {key: tuple(patterns) for key, patterns in settings.acceptance["metadata_filters"].items()}
    acceptance = replace(AcceptanceRules(**settings.acceptance), metadata_filters=filters)
    return TakeInputs(SegmentationSettings(**options), acceptance, restore_corrections(info), annotations)


def select_take_inputs(recording: InputRecording, settings: ExportSettings) -> TakeInputs:
    """Return the current inputs for `recording`.

    With `--append`, a recording that the dataset has keeps its latest segmentation options and filters unless others
    are given, so that a routine append never adds what an earlier export was told to exclude.
    """
    annotations = None
    if path := settings.segmentation.annotations:
        rows = load_annotations(path).entries
        annotations = tuple(row for row in rows if any(map(row.applies_to, recording.copy_paths)))
    inputs = TakeInputs(
        settings.segmentation, settings.acceptance, recording.corrections, annotations, path is not None
    )
    entry = recording.latest_entry
    if settings.append and not settings.reapply and entry and entry.settings:
        return _fill_omitted_options(inputs, restore_take_inputs(entry.settings, entry.info))
    return inputs


def _dump_annotation(annotation: Annotation) -> dict[str, Any]:
    row = {key: value for key, value in asdict(annotation).items() if key not in ("location", "recording", "subtasks")}
    return row | {"subtasks": list(map(asdict, annotation.subtasks))} if annotation.subtasks else row


def _restore_annotation(row: dict[str, Any], location: RowLocation) -> Annotation:
    annotation = Annotation(**row, location=location, recording=None)
    subtasks = tuple(
        AnnotatedSubtask(item["name"], Boundary(**item["start"]), item["end"] and Boundary(**item["end"]))
        for item in row.get("subtasks", ())
    )
    return replace(annotation, start=Boundary(**row["start"]), end=Boundary(**row["end"]), subtasks=subtasks)


def _fill_omitted_options(inputs: TakeInputs, stored: TakeInputs) -> TakeInputs:
    """Return `inputs` with the values of `stored` for the segmentation options and filters that it omits."""
    options = {key: value for key, value in vars(inputs.segmentation).items() if value is not None}
    annotations = stored.annotations
    # The two select the segmentation method, so either replaces both.
    if inputs.segmentation.segment or inputs.segmentation.annotations:
        options |= {"segment": inputs.segmentation.segment, "annotations": inputs.segmentation.annotations}
        annotations = inputs.annotations
    filters = inputs.acceptance.metadata_filters or stored.acceptance.metadata_filters
    policy_takes = inputs.acceptance.policy_takes or stored.acceptance.policy_takes
    acceptance = replace(inputs.acceptance, metadata_filters=filters, policy_takes=policy_takes)
    segmentation = replace(stored.segmentation, **options)
    return replace(inputs, segmentation=segmentation, acceptance=acceptance, annotations=annotations)
