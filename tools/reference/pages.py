"""The generated pages, and the models that each describes."""

from pathlib import Path

from clapboard.dataset.sidecar.model import Sidecar
from clapboard.episodes.corrections.file import CorrectionsFile
from clapboard.messages.protocol.checkpoint import CheckpointState
from clapboard.messages.protocol.control import ControlState
from clapboard.messages.protocol.follower_status import FollowerStatus
from clapboard.messages.protocol.plan import PlanMessage
from clapboard.messages.protocol.recorder_status import RecorderStatus
from clapboard.quality.inspection.model import InspectionReport
from clapboard.rig.calibration import Calibration
from clapboard.rig.model import Rig
from clapboard.rollout.replay.tracking import ReplayReport
from clapboard.station.console.state import ConsoleRequest, ConsoleState
from tools.reference.commands import build_commands_page
from tools.reference.markdown import format_page
from tools.reference.models import format_models

REFERENCE_DIRECTORY = Path(__file__).parents[2] / "docs" / "reference"
RIG_INTRODUCTION = """\
This page lists every key of a rig file, starting with the top level. [Describe a robot](../guide/rig.md) has worked
examples."""
SCHEMAS_INTRODUCTION = """\
This page lists the keys of the files and JSON messages that Clapboard writes.

| Model | Location |
| --- | --- |
| [Sidecar](#sidecar) | `meta/clapboard.json` in a [dataset](datasets.md) |
| [Calibration](#calibration) | A [calibration file](calibration.md) |
| [CorrectionsFile](#correctionsfile) | A [corrections file](corrections.md) |
| [InspectionReport](#inspectionreport) | The output of `clapboard inspect --json` |
| [ConsoleState](#consolestate) | The [topic](topics.md) `clapboard/console` |
| [ConsoleRequest](#consolerequest) | The topic `clapboard/console/requests` |
| [RecorderStatus](#recorderstatus) | The topic `clapboard/recorder` |
| [FollowerStatus](#followerstatus) | The topic `clapboard/followers` |
| [ControlState](#controlstate) | The topic `clapboard/control` |
| [PlanMessage](#planmessage) | The topic `clapboard/policy/plan` |
| [ReplayReport](#replayreport) | The output of `clapboard replay --json` |
| [CheckpointState](#checkpointstate) | The topic `clapboard/policy/checkpoint` |"""
STORED_MODELS = (
    Sidecar,
    Calibration,
    CorrectionsFile,
    InspectionReport,
    ConsoleState,
    ConsoleRequest,
    RecorderStatus,
    FollowerStatus,
    ControlState,
    PlanMessage,
    ReplayReport,
    CheckpointState,
)


def build_pages():
    """Return the text of each generated page, by its path."""
    pages = {
        "cli.md": build_commands_page(),
        "rig.md": format_page("Rig keys", [RIG_INTRODUCTION, *format_models([Rig], "validation")]),
        "schemas.md": format_page("Schemas", [SCHEMAS_INTRODUCTION, *format_models(STORED_MODELS, "serialization")]),
    }
    return {REFERENCE_DIRECTORY / name: text for name, text in pages.items()}
