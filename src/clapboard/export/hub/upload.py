"""Uploads a LeRobot dataset to the Hugging Face Hub. Only the files in a `PushPlan` are sent."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.contents import compute_content_digest, list_dataset_files
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.lerobot.sarm import read_proportions
from clapboard.dataset.sidecar.manifest import read_sidecar_if_unedited
from clapboard.dataset.sidecar.model import SIDECAR_FILE
from clapboard.dataset.sidecar.timing import TIMING_FILE, encode_image_timing, read_image_timing
from clapboard.errors import ClapboardError
from clapboard.export.hub.card import render_dataset_card
from clapboard.export.hub.redaction import find_local_path, redact_sidecar

if TYPE_CHECKING:
    from huggingface_hub import HfApi

CARD_FILE = "README.md"
# Stale files are deleted only under these, so that a license or an image that was added on the Hub stays.
DATASET_PATH_PREFIXES = ("data/", "videos/", "images/", "meta/")
# The Hub times out on much larger commits. LeRobot sees none of the commits until the tag moves.
MAX_FILES_PER_COMMIT = 200
MAX_QUOTED_LINE_LENGTH = 200


@dataclass(frozen=True)
class PushPlan:
    """What a push uploads to the repository `repo_id`."""

    repo_id: str
    # The tag that LeRobot downloads, which is the dataset's format version.
    tag: str
    content_version: str
    # By path in the repository: a local file, or generated content. In upload order, with the metadata last.
    files: dict[str, Path | bytes]
    # Relative paths of the files in the dataset's directory that are not uploaded.
    withheld_files: list[str]


@dataclass(frozen=True)
class PushResult:
    """The repository's URL, and the stale files that the push deleted from it."""

    url: str
    deleted_files: list[str]


def plan_push(dataset: Dataset, repo_id: str, license_id: str | None = None) -> PushPlan:
    """Select the files to upload, and generate the card and the redacted sidecar. The network is not used.

    Raises ClapboardError if `repo_id` is invalid, or if the upload would disclose a local path or an outside file.
    """
    _validate_repo_id(repo_id)
    directory = dataset.directory
    paths = list_dataset_files(dataset)
    _validate_link_targets(directory, paths)
    files: dict[str, Path | bytes] = {path.relative_to(directory).as_posix(): path for path in paths}
    sidecar = read_sidecar_if_unedited(dataset)
    content_version = sidecar.content_version if sidecar else compute_content_digest(dataset)
    if sidecar:
        files[SIDECAR_FILE] = redact_sidecar(sidecar)
    elif image_timing := read_image_timing(directory):
        files[TIMING_FILE] = encode_image_timing(image_timing)
    files[CARD_FILE] = card = _read_or_render_card(dataset, repo_id, content_version, license_id)
    _require_no_local_paths(dataset, card)
    local_files = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    withheld_files = sorted(name for name in local_files if name not in files and not name.startswith("."))
    return PushPlan(repo_id, dataset.version, content_version, files, withheld_files)


def _validate_repo_id(repo_id: str) -> None:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repo_id)
        # The Hub also accepts a name without an owner.
        _owner, _name = repo_id.split("/")
    except ValueError:
        raise ClapboardError(
            f"'{repo_id}' is not a Hub name.", advice="Give OWNER/NAME, in letters, digits, - _ and dots."
        ) from None


def _validate_link_targets(dataset_directory: Path, paths: list[Path]) -> None:
    """Raise ClapboardError if any of `paths` resolves to a file outside `dataset_directory`.

    Otherwise a dataset from someone else could cause any file on this machine to be uploaded.
    """
    allowed_directory = dataset_directory.resolve()
    # In the Hub client's cache, each file of a snapshot links to ../../blobs.
    if allowed_directory.parent.name == "snapshots":
        allowed_directory = allowed_directory.parents[1]
    for path in paths:
        if not path.resolve().is_relative_to(allowed_directory):
            raise ClapboardError(
                f"{path} is a link to a file outside the dataset.", advice="Replace it with a copy (cp -rL)."
            )


def _read_or_render_card(dataset: Dataset, repo_id: str, content_version: str, license_id: str | None) -> bytes:
    """Return the dataset's own README.md if it is a regular file, and otherwise a generated card."""
    path = dataset.directory / CARD_FILE
    if not path.is_file() or path.is_symlink():
        return render_dataset_card(dataset, repo_id, content_version, license_id).encode()
    if license_id:
        raise ClapboardError(
            f"{path} is uploaded as the card, so --license has no effect.",
            advice="Put the license in that file's header, and omit --license.",
        )
    return path.read_bytes()


def _require_no_local_paths(dataset: Dataset, card: bytes) -> None:
    """Raise ClapboardError if a task, a subtask, info.json or `card` contains a local path."""
    lines_by_source = {
        "A task": dataset.tasks.values(),
        "A subtask": [name for proportions in read_proportions(dataset.directory).values() for name in proportions],
        layout.INFO_FILE: (dataset.directory / layout.INFO_FILE).read_bytes().decode(errors="replace").splitlines(),
        CARD_FILE: card.decode(errors="replace").splitlines(),
    }
    for source, lines in lines_by_source.items():
        if line := find_local_path(lines, dataset.directory):
            raise ClapboardError(
                f"{source} holds a local path, which is never uploaded: '{line.strip()[:MAX_QUOTED_LINE_LENGTH]}'.",
                advice="Remove it.",
            )


def push_dataset(plan: PushPlan, *, public: bool = False, progress: Progress = ignore_progress) -> PushResult:
    """Upload the files of `plan`, delete stale ones, and move the tag. The repository is created if it is missing.

    It is made public only if `public` is set, after everything else has succeeded. Without `public`, a repository that
    is already public raises ClapboardError before anything is uploaded.
    """
    from huggingface_hub import HfApi, get_token

    if not get_token():
        raise ClapboardError("There is no Hugging Face token.", advice="Run `hf auth login`, or set HF_TOKEN.")
    api, repo_id = HfApi(), plan.repo_id
    with _translate_hub_errors(repo_id):
        url = api.create_repo(repo_id, repo_type="dataset", private=True, exist_ok=True)
        is_private = api.dataset_info(repo_id).private
        if not is_private and not public:
            raise ClapboardError(f"{repo_id} is public, and nothing was sent.", "Add --public, or give another name.")
        remote_files = api.list_repo_files(repo_id, repo_type="dataset")
        stale_files = [
            name for name in remote_files if name.startswith(DATASET_PATH_PREFIXES) and name not in plan.files
        ]
        _move_tag(api, repo_id, plan.tag, _commit_files(api, plan, stale_files, progress))
        if public and is_private:
            api.update_repo_settings(repo_id, private=False, repo_type="dataset")
    return PushResult(str(url), stale_files)


def _commit_files(api: "HfApi", plan: PushPlan, stale_files: list[str], progress: Progress) -> str:
    """Add the files of `plan` and delete `stale_files`, in as many commits as needed. Returns the last commit's ID."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    names, commit_id = [*plan.files, *stale_files], ""
    message = f"Upload content version {plan.content_version}"
    for start in range(0, len(names), MAX_FILES_PER_COMMIT):
        progress("Uploading", start, len(names))
        operations = [
            CommitOperationAdd(name, plan.files[name]) if name in plan.files else CommitOperationDelete(name)
            for name in names[start : start + MAX_FILES_PER_COMMIT]
        ]
        commit_id = api.create_commit(plan.repo_id, operations, repo_type="dataset", commit_message=message).oid
    return commit_id


def _move_tag(api: "HfApi", repo_id: str, tag: str, commit_id: str) -> None:
    """Point `tag` at `commit_id`. If that fails or is interrupted, restore the tag on its previous commit.

    The Hub has no request that moves a tag, so an existing one must be deleted and created again.
    """
    if all(ref.name != tag for ref in api.list_repo_refs(repo_id, repo_type="dataset").tags):
        api.create_tag(repo_id, tag=tag, revision=commit_id, repo_type="dataset")
        return
    previous_commit_id = api.dataset_info(repo_id, revision=tag).sha
    if previous_commit_id == commit_id:
        return
    try:
        api.delete_tag(repo_id, tag=tag, repo_type="dataset")
        api.create_tag(repo_id, tag=tag, revision=commit_id, repo_type="dataset")
    except BaseException:
        try:
            # The tag still exists if the deletion is what failed.
            api.create_tag(repo_id, tag=tag, revision=previous_commit_id, repo_type="dataset", exist_ok=True)
        except Exception as error:
            raise ClapboardError(
                f"The files are uploaded, but the tag {tag} of {repo_id} could be neither moved nor restored, and may "
                f"be missing: {_format_hub_error(error)}",
                advice="Push again, because LeRobot cannot load the dataset without that tag.",
            ) from None
        raise


@contextmanager
def _translate_hub_errors(repo_id: str) -> Iterator[None]:
    """Convert any error of the Hub client that the block raises to a ClapboardError with advice."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    try:
        yield
    except ClapboardError:
        raise
    except OfflineModeIsEnabled:
        raise ClapboardError("HF_HUB_OFFLINE is set, so nothing was sent.", advice="Unset it to push.") from None
    # Releases of the client use different HTTP libraries, whose errors have no common base class.
    except Exception as error:
        status = getattr(error.response, "status_code", None) if isinstance(error, HfHubHTTPError) else None
        advice = "Push again to resume."
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            advice = f"Log in with a token that may write to {repo_id}."
        raise ClapboardError(f"The push to {repo_id} failed: {_format_hub_error(error)}", advice) from None


def _format_hub_error(error: Exception) -> str:
    """Return the message of `error` on one line, ending in a period."""
    return " ".join(str(error).split()).rstrip(".") + "."
