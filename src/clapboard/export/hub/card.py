"""Renders the dataset card, which is the README.md that the Hub displays."""

import json
import re
from collections import Counter

from clapboard.common.text import format_truncated_list
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.lerobot.sarm import read_proportions
from clapboard.dataset.sidecar.timing import read_image_timing
from clapboard.rig.timing import ImageTiming

MAX_LISTED_TASKS = 50
# Characters that Markdown, HTML, math or emoji syntax would interpret.
MARKUP_CHARACTERS = re.compile(r"[\\`*_\[\]<>|&#!~$:@{}]")


def render_dataset_card(dataset: Dataset, repo_id: str, content_version: str, license_id: str | None) -> str:
    """Return the card as Markdown with a YAML header. It lists the dataset's size, features and most frequent tasks."""
    spec, row_count = dataset.spec, sum(entry.length for entry in dataset.entries)
    header = {
        **({"license": license_id} if license_id else {}),
        "task_categories": ["robotics"],
        "tags": ["LeRobot", "clapboard"],
        "configs": [{"config_name": "default", "data_files": "data/*/*.parquet"}],
    }
    summary_rows = {
        "Robot": _escape_markup(spec.robot_type or "unspecified"),
        "Episodes": f"{len(dataset)}, of which {len(dataset.held_out)} held out",
        "Rows": f"{row_count} at {spec.fps:g} fps ({row_count / spec.fps / 60:.1f} minutes)",
        "Format": f"LeRobot {dataset.version}",
        "Content version": _escape_markup(content_version),
    }
    if spec.cameras and (image_timing := read_image_timing(dataset.directory)):
        summary_rows["Timing"] = _describe_timing(image_timing)
    if subtasks := read_proportions(dataset.directory).get("dense"):
        summary_rows["Subtasks"] = _escape_markup(format_truncated_list(subtasks, MAX_LISTED_TASKS))
    feature_rows = {}
    for key, shape in spec.cameras.items():
        feature_rows[_escape_markup(key)] = f"{shape.width}x{shape.height} {'depth' if shape.depth else 'RGB'}"
    for key, column in spec.columns.items():
        feature_rows[_escape_markup(key)] = _escape_markup(", ".join(column.names or [column.dtype]))
    task_counts = Counter(task for entry in dataset.entries for task in entry.tasks)
    task_rows = {_escape_markup(task): str(count) for task, count in task_counts.most_common(MAX_LISTED_TASKS)}
    lines = [
        "---",
        # JSON is valid YAML, and its quoting keeps a value from being parsed as structure.
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---",
        "",
        f"# {_escape_markup(repo_id)}",
        "",
        "Robot demonstrations in the LeRobot format, uploaded with Clapboard.",
        *_format_table(("Dataset", ""), summary_rows),
        *_format_table(("Feature", "Content"), feature_rows),
        *_format_table(("Task", "Episodes"), task_rows),
    ]
    if len(task_counts) > MAX_LISTED_TASKS:
        lines += ["", f"There are {len(task_counts) - MAX_LISTED_TASKS} more tasks."]
    if dataset.held_out:
        lines += ["", "The statistics cover only the training episodes."]
    usage_example = [
        "from lerobot.datasets.lerobot_dataset import LeRobotDataset",
        "",
        f"dataset = LeRobotDataset({repo_id!r})",
    ]
    return "\n".join([*lines, "", "```python", *usage_example, "```", ""])


def _describe_timing(image_timing: ImageTiming) -> str:
    """Return the name of `image_timing`, and what it requires of a runtime."""
    if image_timing.timing == "exposure":
        return "exposure: each image has the state at its exposure, so a runtime must correct the cameras' latency"
    ages = [f"{_escape_markup(camera)} {age_ms:.0f} ms" for camera, age_ms in image_timing.image_ages_ms.items()]
    return "arrival: each image is as old as a live reader gets it" + (f" ({', '.join(ages)})" if ages else "")


def _format_table(headings: tuple[str, str], rows: dict[str, str]) -> list[str]:
    """Return the lines of a two-column Markdown table, after a blank line."""
    return ["", *(f"| {left} | {right} |" for left, right in [headings, ("---", "---"), *rows.items()])]


def _escape_markup(text: str) -> str:
    """Return `text` on one line, with each of `MARKUP_CHARACTERS` replaced by an HTML character reference."""
    return MARKUP_CHARACTERS.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
