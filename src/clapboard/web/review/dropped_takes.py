"""Finds the takes that `clapboard drop` has removed from the dataset that the page exports to."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from clapboard.dataset.sidecar.model import SIDECAR_FILE, SourceRecording, read_sidecar
from clapboard.episodes.corrections.editor import TakeEditor
from clapboard.episodes.evaluation import ExclusionCode
from clapboard.episodes.take import Outcome, Take
from clapboard.errors import ClapboardError
from clapboard.export.plan import Span
from clapboard.export.takes.derivation import compute_capture_span
from clapboard.export.takes.recordings import InputRecording, restore_corrections
from clapboard.recording.identity import Fingerprint, FingerprintIndex


def find_dropped_takes(dataset_directory: Path, recording: InputRecording, editor: TakeEditor) -> set[int]:
    """Return the numbers of the takes of `editor` that an export of `recording` to `dataset_directory` omits.

    As in that export, a dropped take is restored if its boundaries or its outcome have been edited since.
    """
    numbers: set[int] = set()
    # Export reports a sidecar that cannot be read.
    with suppress(ClapboardError, OSError):
        for entry, receive_span in _iter_dropped_spans(dataset_directory, recording):
            span = compute_capture_span(editor.timeline, receive_span)
            stored_takes = replace(editor, corrections=restore_corrections(entry)).takes
            # Release 0.1.0 stored no settings, without which export cannot apply an edit to an excluded take.
            if entry.settings_index is None or _list_outcomes(stored_takes, span) == _list_outcomes(editor.takes, span):
                numbers.update(take.number for take in editor.takes if span.is_same_take(_get_span(take)))
    return numbers


def _iter_dropped_spans(dataset_directory: Path, recording: InputRecording) -> Iterator[tuple[SourceRecording, Span]]:
    """Yield the sidecar's entry and the span of each take of `recording` that is dropped from the dataset."""
    modified_ns = (dataset_directory / SIDECAR_FILE).stat().st_mtime_ns
    entries: FingerprintIndex[tuple[SourceRecording, Span]] = FingerprintIndex()
    for entry, span in _read_dropped_spans(dataset_directory, modified_ns):
        if entry.content_id == recording.content_id:
            yield entry, span
        elif entry.fingerprint:
            entries.add_fingerprint(Fingerprint.model_validate(entry.fingerprint), (entry, span))
    yield from entries.find_matches(recording.fingerprint)


@lru_cache(maxsize=1)
def _read_dropped_spans(dataset_directory: Path, modified_ns: int) -> list[tuple[SourceRecording, Span]]:
    """Return every dropped take of the dataset. `modified_ns`, its sidecar's modification time, is the cache key."""
    if (sidecar := read_sidecar(dataset_directory)) is None:
        return []
    return [
        (sidecar.recordings[take.recording_index], Span(*take.take_span_ns))
        for take in sidecar.excluded_takes
        if take.code == ExclusionCode.DROPPED and take.take_span_ns
    ]


def _list_outcomes(takes: Sequence[Take], span: Span) -> list[tuple[Span, Outcome]]:
    return [(_get_span(take), take.outcome) for take in takes if span.overlaps(_get_span(take))]


def _get_span(take: Take) -> Span:
    return Span(take.start_ns, take.end_ns)
