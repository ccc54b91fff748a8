"""`firmware_gen profile`: reports the time and memory of each layer."""

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from firmware_gen.cli.options import BaudOption, FirmwareDirectoryArgument, PortOption, TimeoutOption
from firmware_gen.harness import DEFAULT_TIMEOUT
from firmware_gen.utils.command_line import JsonOption
from firmware_gen.utils.errors import DeviceError, InputError, MissingToolError

if TYPE_CHECKING:
    from firmware_gen.harness.connect import LinkOptions
    from firmware_gen.project.firmware import Firmware

# The heading and the format spec for each JSON key of a layer. The last three columns appear only if available.
COLUMNS = {
    "name": ("Layer", ""),
    "kernel": ("Kernel", ""),
    "shapes": ("Shapes", ""),
    "calls": ("Calls", ","),
    "live_ram_bytes": ("Live RAM", ","),
    "flash_bytes": ("Flash", ","),
    "instructions": ("Instructions", ",.0f"),
    "microseconds": ("Microseconds", ",.0f"),
    "estimated_ms": ("Estimated ms", ",.3f"),
}
# The measures of a layer's latency, most accurate first. The table is sorted by the first one that is available.
COST_KEYS = "microseconds", "estimated_ms", "instructions"
MAX_NAME_LENGTH = 48


class LayerTimes(NamedTuple):
    # One value per layer, in `unit`.
    times: list[float]
    unit: str
    device_description: str


def profile_firmware(
    firmware_directory: FirmwareDirectoryArgument = None,
    port: PortOption = None,
    json_path: JsonOption = None,
    baud: BaudOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
) -> None:
    """Show each layer's kernel, time and memory, slowest first."""
    from firmware_gen.estimation.latency import format_milliseconds
    from firmware_gen.harness.connect import LinkOptions
    from firmware_gen.project.firmware import find_firmware
    from firmware_gen.storage.files import write_json
    from firmware_gen.utils.terminal import print_status

    firmware = find_firmware(firmware_directory)
    report = firmware.report
    if not firmware.backend.supports_profiling:
        raise InputError(
            f"Only the native engine can be profiled. Generate this firmware without --engine {report.engine}."
        )
    layers = [{key: layer[key] for key in COLUMNS if key in layer} for layer in report.layers]
    totals: dict[str, float] = {}
    try:
        times, unit, device_description = _measure_layers(firmware, port, LinkOptions(baud, timeout, "semihosting"))
    except MissingToolError as error:
        # The emulator is not installed. The build's latency estimates can still be shown.
        if not report.estimated_ms:
            raise
        summary = f"No instructions were counted: {error}"
    else:
        totals[unit] = sum(times)
        summary = f"{sum(times):,.0f} {unit} on {device_description}, including the profiling overhead."
        for layer, time in zip(layers, times, strict=True):
            layer[unit] = time
    if report.estimated_ms and report.estimated_cycles:
        totals |= {"estimated_cycles": report.estimated_cycles, "estimated_ms": report.estimated_ms}
        summary += f"\nAn estimated {format_milliseconds(report.estimated_ms)} ms on {report.board}."
        if report.front_end:
            totals["front_end_ms"] = front_end_ms = report.front_end["estimated_ms"] or 0
            summary += (
                f" The camera front end, which is not a layer, takes {format_milliseconds(front_end_ms)} ms of that."
            )
        for layer, layer_report in zip(layers, report.layers, strict=True):
            layer["estimated_cycles"] = cycles = layer_report["estimated_cycles"]
            layer["estimated_ms"] = report.estimated_ms * cycles / report.estimated_cycles
    _print_profile(layers, cost_key=next(key for key in COST_KEYS if key in totals))
    print_status(summary)
    if json_path:
        write_json(json_path, {**totals, "layers": layers})


def _measure_layers(firmware: Firmware, port: str | None, link_options: LinkOptions) -> LayerTimes:
    from firmware_gen.harness.connect import connect_device
    from firmware_gen.harness.samples import generate_random_input

    content = generate_random_input(firmware.model, 0).tobytes()
    with connect_device(firmware, port, link_options) as device:
        if device.untimed_reason:
            raise InputError(f"This emulator cannot profile: {device.untimed_reason}. Use a board with --port.")
        if not device.counts_instructions:
            device.infer(content)  # Warm up the caches.
        times = [device.convert_ticks(ticks) for ticks in device.profile_layers(content, len(firmware.report.layers))]
    if not sum(times):
        raise DeviceError("The device's clock did not advance. Check its port_clock().")
    return LayerTimes(times, device.time_unit, device.description)


def _print_profile(layers: list[dict[str, Any]], cost_key: str) -> None:
    """Print `layers` in descending order of `cost_key`, and then each kernel's fraction of the total."""
    from firmware_gen.utils.terminal import print_status, print_table

    columns = {key: column for key, column in COLUMNS.items() if key in layers[0]}
    total_cost = sum(layer[cost_key] for layer in layers)
    layers = [layer | {"name": _truncate_name(layer["name"])} for layer in layers]
    rows = [
        [*(format(layer[key], spec) for key, (_, spec) in columns.items()), f"{layer[cost_key] / total_cost:.1%}"]
        for layer in sorted(layers, key=lambda layer: -layer[cost_key])
    ]
    headings = [*(heading for heading, _ in columns.values()), "Of total"]
    print_table(headings, rows, numeric_columns=range(3, len(headings)))
    cost_by_kernel: Counter[str] = Counter()
    for layer in layers:
        cost_by_kernel[layer["kernel"]] += layer[cost_key]
    fractions = (f"{kernel} {cost / total_cost:.1%}" for kernel, cost in cost_by_kernel.most_common())
    print_status(f"\nBy kernel: {', '.join(fractions)}")


def _truncate_name(name: str) -> str:
    """Keep the end of a long name. TensorFlow joins the names of fused operators, and puts the layer's name last."""
    return name if len(name) <= MAX_NAME_LENGTH else "..." + name[3 - MAX_NAME_LENGTH :]
