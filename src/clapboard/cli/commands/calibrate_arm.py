"""The `clapboard calibrate arm` command."""

import select
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clapboard.errors import ClapboardError, format_choices

if TYPE_CHECKING:
    from clapboard.devices.arms.calibration_procedure import RangeSweep
    from clapboard.rig.devices import ArmDevice

SAMPLE_PERIOD_S = 0.02


def run_calibrate_arm(
    rig: Annotated[str, typer.Option(help="A rig file, or a shipped rig such as so101.")],
    arm_names: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARM", help="Keys under 'devices' in the rig file. The default is every arm."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Calibrate an arm even if it has a calibration file.")
    ] = False,
    restore: Annotated[
        bool, typer.Option("--restore", help="Write the existing calibration file to the servos.")
    ] = False,
) -> None:
    """Measure an arm's joint ranges while you move it, and save them in LeRobot's calibration file."""
    from clapboard.common.terminal_output import print_message, print_result
    from clapboard.devices.arms.calibration_file import find_calibration_path
    from clapboard.rig.devices import ArmDevice
    from clapboard.rig.loader import load_rig

    if replace and restore:
        raise ClapboardError("--replace makes a new calibration and --restore keeps the old one. Give one of them.")
    rig_file = load_rig(rig)
    rig_directory = rig_file.path.parent if rig_file.path else Path()
    arms = {name: device for name, device in rig_file.rig.devices.items() if isinstance(device, ArmDevice)}
    if not arms:
        raise ClapboardError(f"{rig} has no arm to calibrate. Add one with 'type: arm' under 'devices'.")
    for name in arm_names or ():
        if name not in arms:
            raise ClapboardError(f"{rig} has no arm '{name}'. {format_choices(name, arms, 'arms')}")
    for name in arm_names or arms:
        calibration_path = find_calibration_path(name, arms[name], rig_directory)
        if calibration_path.exists() and not (replace or restore):
            print_message(f"{name} is already calibrated. Add --replace to calibrate it again.")
        else:
            _calibrate_arm(name, arms[name], rig_directory, calibration_path, restore)
        print_result(str(calibration_path))


def _calibrate_arm(name: str, arm: "ArmDevice", rig_directory: Path, calibration_path: Path, restore: bool) -> None:
    """Prompt the operator through one arm's calibration. With `restore`, write the existing file to the servos."""
    from clapboard.common.files.output_guard import validate_output_file
    from clapboard.common.terminal_output import print_message
    from clapboard.devices.arms.calibration_file import ARM_CALIBRATION_FILE, load_arm_calibration, save_arm_calibration
    from clapboard.devices.arms.calibration_procedure import (
        RangeSweep,
        prepare_for_calibration,
        write_calibration_to_servos,
    )
    from clapboard.devices.arms.driver import open_servo_bus

    if not restore:
        validate_output_file(calibration_path, ARM_CALIBRATION_FILE)
    existing_calibration = load_arm_calibration(calibration_path, arm) if restore else None
    with open_servo_bus(arm, rig_directory) as bus:
        print_message(
            f"The torque of {name}, on {bus.path}, will be disabled, so the arm can fall. "
            "Rest it on the table or hold it, then press Enter.",
            "bold",
        )
        _wait_for_enter()
        prepare_for_calibration(bus, arm)
        if existing_calibration:
            write_calibration_to_servos(bus, existing_calibration)
            return
        print_message("Put every joint in the middle of its range, then press Enter.")
        _wait_for_enter()
        sweep = RangeSweep(bus, arm)
        print_message(f"Move each of these from end to end, then press Enter: {', '.join(sweep.get_ranges())}.")
        _sample_until_enter(sweep)
        calibration = sweep.build_calibration()
        # The file is saved first, so that --restore can complete a write to the servos that fails.
        save_arm_calibration(calibration_path, calibration)
        write_calibration_to_servos(bus, calibration)


def _sample_until_enter(sweep: "RangeSweep") -> None:
    """Sample the arm's pose and display each joint's range so far, until the operator presses Enter."""
    from rich.live import Live

    from clapboard.common.terminal_output import create_console, escape_control_characters
    from clapboard.devices.arms.units import TICKS_PER_DEGREE

    with Live(console=create_console(stderr=True), transient=True) as display:
        while not select.select([sys.stdin], [], [], SAMPLE_PERIOD_S)[0]:
            sweep.sample_positions()
            lines = (
                f"{joint:<16}{(maximum - minimum) / TICKS_PER_DEGREE:4.0f} degrees"
                for joint, (minimum, maximum) in sweep.get_ranges().items()
            )
            display.update(escape_control_characters("\n".join(lines)))
    _wait_for_enter()


def _wait_for_enter() -> None:
    if not sys.stdin.readline():
        raise ClapboardError("Calibration needs someone to move the arm and press Enter. Run it in a terminal.")
