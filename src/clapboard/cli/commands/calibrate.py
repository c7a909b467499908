"""The `clapboard calibrate` group of commands."""

import typer

from clapboard.cli.commands import calibrate_arm, calibrate_camera, calibrate_latency

calibrate_app = typer.Typer(no_args_is_help=True, help="Measure a camera's latency or lens, or an arm's range.")
calibrate_app.command("latency")(calibrate_latency.run_calibrate_latency)
calibrate_app.command("camera")(calibrate_camera.run_calibrate_camera)
calibrate_app.command("arm")(calibrate_arm.run_calibrate_arm)
