"""Checks that a dataset's metadata is consistent with itself and with the files that are present."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from itertools import combinations

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.metadata import parse_value_names
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.quality.checks.findings import Finding, format_count, format_list
from clapboard.quality.checks.subtasks import check_stages
from clapboard.quality.checks.trainability import check_trainability

PLACEHOLDER_TASK_PATTERN = re.compile(r"\W*(none|null|nan|n/a|todo|tbd|test|task|dummy|default|\d*)\W*", re.I)
# One wrong letter in a word of four gives a similarity of 0.75.
MIN_MISSPELLING_SIMILARITY = 0.74
MIN_MISSPELLED_WORD_LENGTH = 3
# Keeps the comparison linear for thousands of tasks that follow one template.
MAX_COMPARED_TASK_COUNT = 50


def check_metadata(dataset: Dataset, tasks: dict[int, str] | None) -> list[Finding]:
    """Return all metadata findings. `tasks` maps task indices to text, and is None if its file cannot be read."""
    return [
        *_check_totals(dataset, tasks),
        *_check_episode_ranges(dataset),
        *_check_splits(dataset),
        *_check_features(dataset),
        *check_trainability(dataset),
        *_check_files(dataset),
        *_check_tasks(dataset),
        *check_stages(dataset),
    ]


def _check_totals(dataset: Dataset, tasks: dict[int, str] | None) -> Iterator[Finding]:
    """Report an empty dataset, and totals in info.json that differ from the episode and task metadata."""
    entries = dataset.entries
    if not entries:
        yield Finding("counts", "error", "The dataset has no episodes.")
    actual_totals = {"total_episodes": len(entries), "total_frames": sum(entry.length for entry in entries)}
    if tasks is not None:
        actual_totals["total_tasks"] = len(tasks)
    for key, actual_total in actual_totals.items():
        if (declared_total := dataset.info.get(key)) != actual_total:
            message = f"{layout.INFO_FILE} gives {key} as {declared_total}, and the other metadata has {actual_total}."
            yield Finding("counts", "warning" if key == "total_tasks" else "error", message)


def _check_episode_ranges(dataset: Dataset) -> Iterator[Finding]:
    """Check that episode indices and row ranges are consecutive, and that video ranges match the row counts."""
    expected_index, expected_row, fps = 0, 0, dataset.spec.fps
    for entry in dataset.entries:
        if entry.index != expected_index:
            yield Finding(
                "episode_ranges", "error", f"Episode {entry.index} is listed where {expected_index} should be."
            )
        elif entry.from_index != expected_row:
            message = f"Its rows start at {entry.from_index}, and those of the previous episode end at {expected_row}."
            yield Finding("episode_ranges", "error", message, episode=entry.index)
        if entry.to_index - entry.from_index != entry.length or entry.length < 1:
            message = f"Its length is {entry.length}, and its rows are {entry.from_index} to {entry.to_index}."
            yield Finding("episode_ranges", "error", message, episode=entry.index)
        for camera, span in entry.videos.items():
            video_s = span.to_s - span.from_s
            # Negated so that NaN is reported too.
            if not abs(video_s * fps - entry.length) < 0.5:
                message = f"{camera} has a time range of {video_s:.3f} s for {entry.length / fps:.3f} s of rows."
                yield Finding("episode_ranges", "warning", message, camera, episode=entry.index)
        expected_index, expected_row = entry.index + 1, entry.to_index


def _check_splits(dataset: Dataset) -> Iterator[Finding]:
    """Report splits in info.json that are malformed, exceed the episode count or overlap."""
    splits, ranges = dataset.info.get("splits"), {}
    for name, range_text in splits.items() if isinstance(splits, dict) else ():
        if match := re.fullmatch(r"(\d{1,12}):(\d{1,12})", str(range_text)):
            ranges[name] = range(int(match[1]), int(match[2]))
        if not match or ranges[name].stop > len(dataset):
            message = f"The split {name} is {range_text}, and the dataset has {format_count(len(dataset), 'episode')}."
            yield Finding("splits", "warning", message)
    for (first_name, first), (second_name, second) in combinations(ranges.items(), 2):
        for index in range(max(first.start, second.start), min(first.stop, second.stop, len(dataset))):
            message = f"It is in both {first_name} and {second_name}."
            yield Finding("splits", "error", message, episode=dataset.entries[index].index)


def _check_features(dataset: Dataset) -> Iterator[Finding]:
    """Check that the index columns exist, and that the state and the action name their joints consistently."""
    if missing_keys := [key for key in layout.INDEX_COLUMNS if key not in dataset.features]:
        yield Finding("features", "error", f"The features lack {format_list(missing_keys)}.")
    names_by_key = {
        key: parse_value_names(dataset.features[key]) for key in (STATE, ACTION) if key in dataset.spec.columns
    }
    for key, names in names_by_key.items():
        if names is None and dataset.features[key].get("names"):
            yield Finding("joint_names", "warning", f"{key} does not have one name for each value.", key)
        elif names is None:
            yield Finding("joint_names", "info", f"{key} does not name its values.", key)
        elif repeated_names := [name for name, count in Counter(names).items() if count > 1]:
            yield Finding("joint_names", "warning", f"{key} has more than one {format_list(repeated_names)}.", key)
    state_names, action_names = names_by_key.get(STATE) or (), names_by_key.get(ACTION) or ()
    state_order = [name for name in state_names if name in action_names]
    action_order = [name for name in action_names if name in state_names]
    if state_order != action_order:
        message = f"The state has {format_list(state_order)}, and the action has {format_list(action_order)}."
        yield Finding("joint_names", "warning", message, ACTION)


def _check_files(dataset: Dataset) -> Iterator[Finding]:
    """Report tables and videos that no episode uses, and symbolic links among those that are used."""
    directory = dataset.directory
    used_paths = {entry.data_path for entry in dataset.entries}
    used_paths |= {span.path for entry in dataset.entries for span in entry.videos.values()}
    for pattern in ("data/*/*.parquet", "videos/*/*/*.mp4"):
        unused_paths = sorted(
            path.relative_to(directory)
            for path in directory.glob(pattern)
            if path not in used_paths and not path.name.startswith(".")
        )
        if unused_paths:
            # LeRobot concatenates every table of a v3.0 dataset, so an extra one shifts the row indices.
            is_loaded = dataset.version == "v3.0" and pattern.startswith("data")
            message = f"No episode uses {format_list(unused_paths)}."
            yield Finding("stray_files", "error" if is_loaded else "warning", message)
    if links := sorted(path.relative_to(directory) for path in used_paths if path.is_symlink()):
        yield Finding("linked_files", "info", f"These are symbolic links: {format_list(links)}.")


def _check_tasks(dataset: Dataset) -> Iterator[Finding]:
    """Report episodes whose task is empty, a placeholder, or a near duplicate of a more common task."""
    episodes_by_task: dict[str, list[int]] = defaultdict(list)
    for entry in dataset.entries:
        for task in entry.tasks or [""]:
            if not task.strip():
                yield Finding("empty_task", "error", "It has no task.", episode=entry.index)
            elif PLACEHOLDER_TASK_PATTERN.fullmatch(task):
                yield Finding("empty_task", "warning", f"Its task is only '{task}'.", episode=entry.index)
            else:
                episodes_by_task[task].append(entry.index)
    episode_counts = {task: len(episodes) for task, episodes in episodes_by_task.items()}
    for task, common_task in _find_task_variants(episode_counts).items():
        message = f"Its task '{task}' is nearly the same as '{common_task}'."
        yield from (Finding("similar_tasks", "warning", message, episode=index) for index in episodes_by_task[task])


def _find_task_variants(episode_counts: Mapping[str, int]) -> dict[str, str]:
    """Map each task to a more frequent one that differs from it only in case, punctuation or one misspelled word."""
    words_by_task = {task: re.findall(r"\w+", task.casefold()) for task in episode_counts}
    task_count_by_word = Counter(word for words in words_by_task.values() for word in set(words))
    # The hash of a task with one word blanked out, to the tasks seen so far that match it and their word in the blank.
    tasks_by_context: dict[int, list[tuple[str, str]]] = defaultdict(list)
    variants: dict[str, str] = {}
    for task in sorted(episode_counts, key=lambda task: -episode_counts[task]):
        words = words_by_task[task]
        for index, word in enumerate(words):
            candidates = tasks_by_context[hash((*words[:index], None, *words[index + 1 :]))]
            for other_task, other_word in candidates[:MAX_COMPARED_TASK_COUNT]:
                is_rare = task_count_by_word[word] == 1 and 2 * episode_counts[task] <= episode_counts[other_task]
                if word == other_word or (is_rare and _is_misspelling(word, other_word)):
                    variants.setdefault(task, other_task)
            candidates.append((task, word))
    return variants


def _is_misspelling(word: str, reference: str) -> bool:
    """Return whether `word` differs from `reference` by about one letter, or only in the order of its letters."""
    if not (word + reference).isalpha() or abs(len(word) - len(reference)) > 1:
        return False
    if min(len(word), len(reference)) < MIN_MISSPELLED_WORD_LENGTH:
        return False
    similarity = SequenceMatcher(None, word, reference).ratio()
    return similarity > MIN_MISSPELLING_SIMILARITY or sorted(word) == sorted(reference)
