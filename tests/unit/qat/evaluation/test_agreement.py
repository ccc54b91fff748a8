from pathlib import Path

import numpy as np

from qat.evaluation.agreement import Agreement


def make_agreement(rows):
    """Each of `rows` is (the float probability of class 0, the integer model's class)."""
    probabilities = np.array([[top, (1 - top) / 2, (1 - top) / 2] for top, _ in rows])
    classes = np.array([int8_class for _, int8_class in rows])
    paths = [Path(f"{index}.png") for index in range(len(rows))]
    return Agreement(["a", "b", "c"], paths, probabilities, np.eye(3)[classes], classes)


def test_only_confident_images_decide_the_outcome():
    agreement = make_agreement([(0.4, 1)] * 10 + [(0.9, 0)] * 9 + [(0.6, 2)])
    record = agreement.to_json()
    assert (record["agreement"], record["confident_images"], record["confident_agreement"]) == (0.45, 10, 0.9)
    assert record["disagreements"][0] == {
        "image": "19.png",
        "float_label": "a",
        "float_probability": 0.6,
        "int8_label": "c",
        "int8_probability": 1.0,
    }
    assert agreement.find_problems(0.9) == []
    assert "9 of 10 confident held-out images" in agreement.find_problems(0.91)[0]


def test_all_images_decide_if_none_is_confident():
    agreement = make_agreement([(0.4, 1), (0.5, 0)])
    assert agreement.to_json()["confident_agreement"] is None
    assert "1 of 2 held-out images" in agreement.find_problems(0.9)[0]
