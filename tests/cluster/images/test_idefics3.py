import json
import random

import numpy as np
import pytest

from cluster.images.idefics3 import Idefics3
from tests.cluster.images.files import noise

SMALL = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}}


@pytest.mark.parametrize(
    "config",
    [
        SMALL,
        SMALL | {"size": {"longest_edge": 31}},
        SMALL | {"do_resize": False, "resample": 2},
        SMALL | {"do_image_splitting": False},
    ],
)
def test_every_pixel_is_that_of_transformers(tmp_path, config):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    ours, rng = Idefics3(tmp_path), random.Random(0)
    theirs = Idefics3ImageProcessorPil(**config, do_rescale=False, do_normalize=False, do_pad=False)
    sizes = [(rng.randint(4, 150), rng.randint(4, 150)) for _ in range(40)]
    for size in [(64, 64), (32, 32), (700, 4), (4, 700), *sizes]:
        text, tiles = ours.split(noise(*size))
        expected = theirs([noise(*size)], return_row_col_info=True)
        assert np.array_equal(np.array(tiles).transpose(0, 3, 1, 2), expected["pixel_values"][0]), size
        assert text.count("_col_1>") == expected["rows"][0][0]
        assert text.count("<image>") == 169 * len(tiles)
