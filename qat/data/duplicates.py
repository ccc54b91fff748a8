"""Groups duplicate images, so that all copies of an image can be assigned to the same split."""

from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from firmware_gen.imaging.near_duplicates import find_duplicate_pairs


def group_duplicates(image_hashes: Sequence[bytes]) -> list[int]:
    """Return a group ID for each image. An image and its resized or re-encoded copies have the same ID."""
    return label_components(len(image_hashes), find_duplicate_pairs(image_hashes))


def merge_groups(first_ids: Sequence[int], second_ids: Sequence[int]) -> list[int]:
    """Return group IDs such that two images are in one group if they share an ID in `first_ids` or in `second_ids`.

    Both arguments must be results of `label_components`.
    """
    return label_components(len(first_ids), [*enumerate(first_ids), *enumerate(second_ids)])


def label_components(node_count: int, edges: Iterable[tuple[int, int]]) -> list[int]:
    """For each node of the graph with `edges`, return the index of the node that represents its connected component."""
    components = DisjointSet(range(node_count))
    for edge in edges:
        components.merge(*edge)
    return [components[index] for index in range(node_count)]
