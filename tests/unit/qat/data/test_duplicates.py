from PIL import Image

from firmware_gen.datasets.layouts import list_directory_images
from firmware_gen.imaging.input_spec import InputSpec
from qat.data.duplicates import group_duplicates
from qat.data.pixel_cache import PixelCache
from tests.support.images import write_images


def test_resized_and_reencoded_copy_is_grouped_with_original(tmp_path):
    root = write_images(tmp_path / "data", size=96)
    Image.open(root / "red/3.png").resize((70, 80)).save(root / "blue/copy.jpg", quality=90)
    paths = [image.path for image in list_directory_images(root)]
    group_ids = group_duplicates(PixelCache(tmp_path / "cache", InputSpec.square(64)).write_images(paths))
    grouped_names = [
        path.name for path, group_id in zip(paths, group_ids, strict=True) if group_ids.count(group_id) > 1
    ]
    assert grouped_names == ["copy.jpg", "3.png"]
