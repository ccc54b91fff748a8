"""The `firmware_gen` command. Each subcommand defers its imports until it runs, so that --help starts quickly."""

from firmware_gen.cli import boards, capture, flash, generate, profile, run, verify
from firmware_gen.utils.command_line import create_app, run_app

app = create_app(
    "Generate firmware from an int8 .tflite model, and verify it on a board or an emulator.\n\n"
    "Without a subcommand, generate and build the firmware for --board."
)
app.callback(invoke_without_command=True)(generate.generate_firmware)
app.command("boards")(boards.list_boards)
app.command("flash")(flash.flash_board)
app.command("verify")(verify.verify_device)
app.command("run")(run.run_inference)
app.command("profile")(profile.profile_firmware)
app.command("capture")(capture.capture_dataset)


def main() -> None:
    run_app(app)
