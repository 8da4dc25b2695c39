"""Pixels and token ids, against transformers' processors."""

import functools
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from msgspec.structs import replace

from inspan.core.errors import InspanError, RequestError
from inspan.text.images import ImageProcessor
from inspan.text.images.processor import _read_config
from inspan.text.tokenizer import Tokenizer
from tests.checkpoint.mistral_files import write_tekken
from tests.vision_models import TOWERS, VisionModel, noise

sizes = st.tuples(st.integers(5, 300), st.integers(5, 300))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: VisionModel(family, tmp_path_factory.mktemp(family)))


@functools.cache
def ours(model):
    return model.our_processor(), Tokenizer(model.folder)


def encoded(model, text, pictures):
    processor, tokenizer = ours(model)
    return processor.encode(text, list(map(processor.prepare, pictures)), tokenizer.encode)


def normalised(image, token_size=8):
    pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.rows * token_size, -1, 3)
    return ((pixels - image.mean) / image.spread).transpose(2, 0, 1)


def their_tiles(model, inputs):
    """Each as [RGB, height, width]."""
    values = inputs["pixel_values"].numpy()
    if model.family == "mistral3":
        edges = inputs["image_sizes"].tolist()
        return [tile[:, :high, :wide] for tile, (high, wide) in zip(values, edges, strict=True)]
    if model.family == "qwen3_5":
        grids = inputs["image_grid_thw"].numpy()
        return [
            patches.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[..., 0, :, :]
            .transpose(4, 0, 2, 5, 1, 3, 6)
            .reshape(3, rows * 4, columns * 4)
            for patches, (_, rows, columns) in zip(
                np.split(values, grids.prod(1).cumsum()[:-1]), grids, strict=True
            )
        ]
    return values[0, ..., :32, :32] if model.family == "idefics3" else values


@pytest.mark.parametrize("family", TOWERS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(sizes, min_size=1, max_size=3))
@example([(1, 1), (68, 68), (1000, 15), (15, 1000)])
def test_pixels_and_tokens_are_those_of_transformers(models, family, sizes):
    model = models(family)
    pictures = [noise(*size, seed) for seed, size in enumerate(sizes)]
    text = "Look:\n" + f"{model.mark}\n" * (len(sizes) - 1) + f"{model.mark} Well?"
    tokens, images = encoded(model, text, pictures)
    inputs = model.inputs(text, pictures)
    assert [tokens] == inputs["input_ids"].tolist()
    for image, tile in zip(images, their_tiles(model, inputs), strict=True):
        np.testing.assert_allclose(normalised(image), tile, atol=1e-5)

    spec = ours(model)[0].spec
    places = [i.position_of(feature) for i in images for feature in range(i.rows * i.columns)]
    assert places == [place for place, token in enumerate(tokens) if token == spec.image_token]
    assert images[-1].stop == places[-1] + 1
    for place in range(len(tokens)):
        before = sum(image.features_before(place) for image in images)
        assert before == np.searchsorted(places, place)


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize("size", [(1, 200), (199, 1), (2000, 10), (1, 60000), (60000, 1)])
def test_thin_pictures_stay_within_the_towers_bounds(models, family, size):
    processor, _ = ours(models(family))
    if family == "qwen3_5" and max(size) > 200 * min(size):
        with pytest.raises(RequestError, match="over 200 times the other"):
            processor.prepare(noise(*size))
        return
    for tile in processor.prepare(noise(*size)).tiles:
        assert 0 < tile.rows * tile.columns <= processor.spec.most_tokens
        assert len(tile.pixels) == 3 * 8 * 8 * tile.rows * tile.columns


@pytest.mark.parametrize("family", TOWERS)
def test_text_cannot_pose_as_an_image(models, family):
    model = models(family)
    for count in (0, 2):
        with pytest.raises(RequestError, match=f"it has {count}, and needs 1"):
            encoded(model, "Look: " + model.mark * count, [noise(20, 20)])
    if family == "gemma3":
        with pytest.raises(RequestError, match="<image_soft_token>"):
            encoded(model, f"<image_soft_token>{model.mark}", [noise(20, 20)])


@pytest.mark.parametrize("size", [(1000, 345), (345, 1000), (1000, 337), (50, 25)])
def test_with_tekken_a_grid_is_that_of_mistral_common(models, size, tmp_path):
    tekken = write_tekken(tmp_path, 7, image_patch_size=4, max_image_size=72, spatial_merge_size=2)
    theirs = MistralTokenizer.from_file(tekken).instruct_tokenizer.image_encoder
    spec = replace(ours(models("mistral3"))[0].spec, image_token=theirs.image_token)
    (tile,) = ImageProcessor(spec, tmp_path, Tokenizer(tekken)).prepare(noise(*size)).tiles
    assert (tile.columns, tile.rows) == theirs._image_to_num_tokens(noise(*size))


def test_a_digest_tells_content_and_shape_apart(models):
    processor, _ = ours(models("mistral3"))
    black = [noise(*size).point(lambda _: 0) for size in [(16, 32), (32, 16)]]
    pictures = [noise(16, 32), noise(16, 32), noise(16, 32, seed=1), *black]
    digests = [processor.prepare(picture).tiles[0].digest for picture in pictures]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


def test_a_digest_follows_the_normalisation_since_pages_on_disk_outlive_a_config(models):
    model = models("mistral3")
    processor, tokenizer = ours(model)
    stored = _read_config(model.folder).changed(image_mean=[0.1] * 3)
    other = ImageProcessor(processor.spec, stored, tokenizer)
    first, second = (one.prepare(noise(16, 32)).tiles[0] for one in (processor, other))
    assert first.pixels == second.pixels and first.digest != second.digest


@pytest.mark.parametrize(
    "family, overrides, tokens",
    [
        ("idefics3", {"do_image_splitting": False}, 16),
        ("idefics3", {"size": {"longest_edge": 102}}, 10 * 16),
        ("mistral3", {"size": {"longest_edge": 32}}, 16),
        ("qwen3_5", {"max_pixels": 40 * 40}, 25),
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 24 * 24}}, 9),
    ],
)
def test_overrides(models, family, overrides, tokens):
    assert models(family).our_processor(**overrides).prepare(noise(200, 200)).tokens == tokens


@pytest.mark.parametrize(
    "family, overrides, message",
    [
        ("qwen3_5", {"fps": 2}, "has the key 'fps'"),
        ("qwen3_5", {"max_pixels": "many"}, "has a bad 'max_pixels'"),
        ("mistral3", {"size": {"height": 8}}, "has no 'longest_edge'"),
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan"),
    ],
)
def test_bad_overrides(models, family, overrides, message):
    with pytest.raises(InspanError, match=rf"\[bad-setting\].*{message}"):
        models(family).our_processor(**overrides)


@pytest.mark.parametrize("joined", [True, False])
def test_the_preprocessors_config_may_be_a_section_or_missing(joined, tmp_path):
    model = VisionModel("mistral3", tmp_path)
    expected = model.our_processor().prepare(noise(200, 100))
    (tmp_path / "preprocessor_config.json").unlink()
    if joined:
        section = {"image_processor": {"size": {"longest_edge": 32}}}
        (tmp_path / "processor_config.json").write_text(json.dumps(section))
        assert model.our_processor().prepare(noise(200, 100)).tokens == 4 * 2
    else:
        assert model.our_processor().prepare(noise(200, 100)) == expected
