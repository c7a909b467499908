"""Clapboard records robot teleoperation on ROS 2 and exports it as aligned LeRobot datasets."""

# Not imported from typing, because Ctrl-C during that import would precede the command's handler.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from clapboard.dataset.lerobot.reader import Dataset, open_dataset
    from clapboard.dataset.model import DatasetSpec, Episode
    from clapboard.dataset.normalization import Statistics, to_channels_first
    from clapboard.errors import ClapboardError

__version__ = "0.1.0"
__all__ = ["ClapboardError", "Dataset", "DatasetSpec", "Episode", "Statistics", "open_dataset", "to_channels_first"]

# Imported on first use, since every command and node loads this file.
_MODULES = {
    "ClapboardError": "errors",
    "Dataset": "dataset.lerobot.reader",
    "DatasetSpec": "dataset.model",
    "Episode": "dataset.model",
    "Statistics": "dataset.normalization",
    "open_dataset": "dataset.lerobot.reader",
    "to_channels_first": "dataset.normalization",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _MODULES:
        raise AttributeError(f"module 'clapboard' has no attribute '{name}'")
    return getattr(import_module(f"clapboard.{_MODULES[name]}"), name)
