"""Explains how to convert a file that is not an importable network, such as a Keras model, to ONNX."""

from pathlib import Path

from firmware_gen.utils.terminal import quote_argument

KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
PYTORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")


def find_export_hint(name: str) -> str | None:
    """Return the instructions for the file or directory `name`, or None if it is not in a known foreign format.

    The file is never opened, because loading a pickle or a Keras file can execute code.
    """
    path = Path(name)
    suffix, source, target = path.suffix.lower(), repr(name), repr(f"{path.stem}.onnx")
    if suffix in KERAS_SUFFIXES:
        return (
            f"{name} is a Keras model. Export it to ONNX where the latest Keras and tf2onnx are installed:\n"
            f"  import keras; model = keras.saving.load_model({source}, compile=False); "
            f"model(keras.ops.zeros([1, *model.input_shape[1:]])); model.export({target}, format='onnx')\n"
            "and pass that file instead."
        )
    if suffix in PYTORCH_SUFFIXES:
        return (
            f"{name} is a PyTorch checkpoint, which needs the code of its network. Build `model`, load the checkpoint "
            "into it, and export it to ONNX with your input's shape. The exporter needs the package onnxscript:\n"
            f"  torch.onnx.export(model.eval(), (torch.zeros(1, 3, HEIGHT, WIDTH),), {target})\n"
            "and pass that file instead. Or pass package.module:function, where the function takes the class count "
            "and returns `model`. For an Ultralytics checkpoint, run:\n"
            f"  yolo export {quote_argument(f'model={name}')} format=onnx"
        )
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        directory = path.parent if path.name == "saved_model.pb" else path
        return (
            f"{name} is a TensorFlow SavedModel. Export it to ONNX:\n"
            f"  python -m tf2onnx.convert --saved-model {quote_argument(directory)} --output model.onnx\n"
            "and pass that file instead."
        )
    if suffix == ".tflite":
        return (
            f"{name} is a TFLite model. If it is int8 already, pass it to firmware_gen as --model. Otherwise export "
            "it to ONNX:\n"
            f"  python -m tf2onnx.convert --tflite {quote_argument(name)} --output model.onnx\n"
            "and pass that file instead."
        )
    return None
