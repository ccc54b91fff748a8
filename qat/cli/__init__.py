"""The `qat` command. Each subcommand imports its dependencies only when it runs, so that --help is fast."""

import sys

from firmware_gen.utils.command_line import create_app, run_app
from firmware_gen.utils.errors import MissingToolError
from firmware_gen.utils.install_hints import format_pip_command
from qat.cli import audit, compare, data, evaluate, models, predict, pretrain, quantize, thresholds, train
from qat.cli.process_settings import configure_process

app = create_app("Train a tiny image classifier with quantization-aware training, and export it as int8 TFLite.")
app.command("train")(train.train_model)
app.command("quantize")(quantize.quantize_model)
app.command("pretrain")(pretrain.pretrain_backbone)
app.command("eval")(evaluate.evaluate_model)
app.command("compare")(compare.compare_models)
app.command("predict")(predict.classify_images)
app.command("thresholds")(thresholds.update_thresholds)
app.command("data")(data.inspect_dataset)
app.command("audit")(audit.audit_labels)
app.command("models")(models.list_models)


def main() -> None:
    configure_process()
    try:
        run_app(app)
    except ModuleNotFoundError as error:
        # The package can be installed without PyTorch and the other training dependencies.
        hint = f"Run `{format_pip_command('.')}` in the project's directory, to install what training needs."
        print(f"Error: this command needs {error.name}, which is not installed. {hint}", file=sys.stderr)
        sys.exit(MissingToolError.exit_status)
