"""The search for training settings that meet a flash, RAM and latency budget, and the check of the trained model.

The search varies the input size, the fraction of channels that pruning keeps, and the weight bits. A synthetic cost
model replaces the firmware builds.
"""

from collections import defaultdict
from types import SimpleNamespace

import pytest

from firmware_gen.targets.catalog import load_board
from firmware_gen.utils.errors import DoesNotFitError, InputError
from qat.layers import InputSizeError
from qat.preflight import budget
from qat.runs.recipe import Recipe

BOARD = load_board("nucleo-f446re")


FRONT_END_MS = 30


def compute_cost(recipe, flash_bytes_per_row=100, frame=None):
    """Return a mock build report.

    Flash usage grows with the input size, because a real firmware stores a list of kernel calls for the image's rows.
    """
    spec, front_end = recipe.input_spec, frame and defaultdict(int, estimated_ms=FRONT_END_MS)
    return SimpleNamespace(
        estimated_ms=400 * spec.pixel_count / 256**2 * (1 + recipe.keep_channels) / 2 + FRONT_END_MS * bool(frame),
        flash_bytes=int(40_000 + 25_000 * recipe.bits * recipe.keep_channels + flash_bytes_per_row * spec.height),
        ram_bytes=int(256 * spec.width * (1 + recipe.keep_channels)),
        front_end=front_end,
        arena_bytes=1,
    )


def is_within_budget(recipe):
    cost = compute_cost(recipe)
    fits_flash = cost.flash_bytes + budget.FLASH_MARGIN_BYTES <= recipe.max_flash
    return fits_flash and cost.estimated_ms * budget.LATENCY_MARGIN <= (recipe.max_latency_ms or float("inf"))


@pytest.fixture(autouse=True)
def built_recipes(monkeypatch):
    recipes = []
    monkeypatch.setattr(budget, "export_dummy_model", lambda recipe, _labels: recipe)
    monkeypatch.setattr(
        budget,
        "dry_run_build_allowing_flash_overflow",
        lambda recipe, _board, frame, _ram: recipes.append(recipe) or compute_cost(recipe, frame=frame),
    )
    return recipes


@pytest.fixture
def select_candidate(monkeypatch, built_recipes):
    """A function that runs the search with the given settings held fixed, and returns (size, keep_channels, bits)."""
    monkeypatch.setattr(budget, "dry_run_build_allowing_flash_overflow", lambda recipe, *_: compute_cost(recipe, 0))

    def run_search(board_name=BOARD.name, **settings):
        recipe = budget.search_within_budget(Recipe(**settings), ["a", "b"], load_board(board_name), settings)
        return recipe.size, recipe.keep_channels, recipe.bits

    return run_search


def search_recipe(**settings):
    return budget.search_within_budget(Recipe(**settings), ["a", "b"], BOARD, ())


@pytest.mark.parametrize("max_latency_ms", [None, 20, 75, 200])
@pytest.mark.parametrize("max_flash", ["75K", "80K", "86K", "92K", "120K", "200K"])
def test_search_chooses_the_largest_size_that_fits(max_flash, max_latency_ms, built_recipes):
    recipe = search_recipe(max_flash=max_flash, max_latency_ms=max_latency_ms)
    assert is_within_budget(recipe)
    assert recipe.size == 256 or not is_within_budget(recipe.model_copy(update={"size": recipe.size + 32}))
    assert len(built_recipes) == len(set(built_recipes))


def test_search_reduces_only_the_settings_that_the_budget_requires(select_candidate):
    assert select_candidate(max_latency_ms=500, max_flash="300K") == (256, 1, 8)
    assert select_candidate(max_latency_ms=240) == (192, 1, 8)
    assert select_candidate(max_flash="200K") == (256, 0.75, 8)
    assert select_candidate(max_latency_ms=55, max_flash="120K") == (96, 0.75, 4)
    assert select_candidate(max_latency_ms=90, max_flash="150K", bits=8, size=128) == (128, 0.5, 8)


def test_failed_search_reports_limits_that_can_be_met(select_candidate):
    with pytest.raises(DoesNotFitError, match=r"Use --max-latency-ms 5 and --max-flash 70K\.$"):
        select_candidate(max_latency_ms=1, max_flash="20K")
    assert select_candidate(max_latency_ms=5, max_flash="70K") == (32, 0.25, 4)
    with pytest.raises(DoesNotFitError, match=r"Use --max-flash 94K, or omit --bits\.$"):
        select_candidate(max_flash="80K", bits=8)


def test_search_meets_a_ram_limit_or_reports_one_that_can_be_met(select_candidate):
    assert select_candidate(max_ram="65K") == (128, 1, 8)
    # 128 px takes exactly 64 KiB, which leaves no margin.
    assert select_candidate(max_ram="64K") == (96, 1, 8)
    assert select_candidate(max_ram="50K", size=128) == (128, 0.5, 8)
    with pytest.raises(DoesNotFitError, match=r"Use --max-ram 11K\.$"):
        select_candidate(max_ram="8K")
    assert select_candidate(max_ram="11K") == (32, 0.25, 8)


def test_trained_model_over_the_ram_limit_is_a_problem():
    ram_bytes = compute_cost(Recipe()).ram_bytes
    record, problems = budget.check_budget(Recipe(), Recipe(max_ram=ram_bytes), BOARD)
    assert (record["max_ram_bytes"], record["ram_bytes"], problems) == (ram_bytes, ram_bytes, [])
    (problem,) = budget.check_budget(Recipe(), Recipe(max_ram=ram_bytes - 1), BOARD)[1]
    assert "exceeds --max-ram" in problem


def test_search_and_check_count_the_camera_front_end():
    assert search_recipe(max_latency_ms=70).size == 96
    assert search_recipe(max_latency_ms=70, frame_size="320x240").size == 64
    with pytest.raises(DoesNotFitError, match=r"includes the camera front end.* or use a smaller --frame-size"):
        search_recipe(max_latency_ms=FRONT_END_MS, frame_size="320x240")
    (problem,) = budget.check_budget(Recipe(size=96), Recipe(max_latency_ms=70, frame_size="320x240"), BOARD)[1]
    assert "exceeds --max-latency-ms" in problem


@pytest.mark.parametrize(
    ("size", "max_latency_ms", "expected"),
    [("256x128", 60, (128, 64)), ("256x192", 90, (128, 96)), ("192x256", 90, (96, 128)), ("256x128", 10, (64, 32))],
)
def test_search_keeps_the_aspect_ratio(size, max_latency_ms, expected):
    assert search_recipe(size=size, max_latency_ms=max_latency_ms).size == expected


@pytest.mark.parametrize(("bits", "storage_bits"), [(2, 4), (3, 4), (4, None), (6, 8), (8, None)])
def test_bit_width_that_saves_no_flash_gets_a_note(bits, storage_bits, monkeypatch):
    monkeypatch.setattr(budget, "print_status", (notes := []).append)
    budget.warn_about_unpacked_bits(bits)
    assert [f"saves no flash over --bits {storage_bits}" in note for note in notes] == [True] * bool(storage_bits)


def test_latency_budget_requires_a_board_with_a_cycle_model(select_candidate):
    with pytest.raises(InputError, match="requires a latency estimate for rpi4"):
        select_candidate("rpi4", max_latency_ms=5)


def test_search_does_not_exceed_the_initial_size():
    assert search_recipe(size=96, max_flash="400K").size == 96


@pytest.mark.parametrize(("valid_sizes", "expected"), [({96, 160, 256}, 160), ({128, 192, 256}, 128)])
def test_search_skips_sizes_that_the_network_rejects(valid_sizes, expected, monkeypatch):
    def build_model(recipe, _labels):
        if recipe.size not in valid_sizes:
            raise InputSizeError("Invalid size.")
        return recipe

    monkeypatch.setattr(budget, "export_dummy_model", build_model)
    assert search_recipe(max_flash="86K").size == expected


def test_latency_budget_is_reported_as_unchecked_if_there_is_no_estimate(monkeypatch):
    report = SimpleNamespace(**vars(compute_cost(Recipe())) | {"estimated_ms": None})
    monkeypatch.setattr(budget, "dry_run_build_allowing_flash_overflow", lambda *_: report)
    with pytest.raises(InputError, match="cannot be checked"):
        search_recipe(max_latency_ms=5)
    (problem,) = budget.check_budget(None, Recipe(max_latency_ms=5), BOARD)[1]
    assert "--max-latency-ms was not checked" in problem


def test_failed_build_is_reported_without_an_exception(monkeypatch):
    def raise_memory_error(*_arguments):
        raise MemoryError

    monkeypatch.setattr(budget, "dry_run_build_allowing_flash_overflow", raise_memory_error)
    (problem,) = budget.check_budget(None, Recipe(max_flash="100K"), BOARD)[1]
    assert "budget was not checked" in problem
