import numpy as np
import pytest
import shapely

from detlight.data import scenes
from detlight.data.images import load_image
from detlight.data.sources import read_data


@pytest.fixture(scope="module")
def annotations():
    return read_data("scenes:count=40,seed=3,size=192")


def test_a_scene_depends_on_its_seed_and_number_alone(annotations):
    fewer, other = read_data("scenes: seed=3, count=2"), read_data("scenes:count=2,seed=4")
    np.testing.assert_array_equal(fewer.boxes, annotations.boxes[: len(fewer.boxes)])
    first = load_image(annotations, 1)
    load_image(annotations, 1).fill(0)
    np.testing.assert_array_equal(load_image(fewer, 1), first)
    scenes._remembered.cache_clear()
    np.testing.assert_array_equal(load_image(fewer, 1), first)
    assert (load_image(other, 1) != first).any()


def test_boxes_are_the_outlines_and_lie_inside(annotations):
    outlines = annotations.read_outlines()
    polygons = [shapely.Polygon(outlines[row][0]) for row in range(len(outlines))]
    np.testing.assert_allclose(annotations.boxes, shapely.bounds(polygons))
    np.testing.assert_allclose(annotations.areas, shapely.area(polygons), rtol=1e-3)
    assert ((annotations.boxes > 0) & (annotations.boxes < 192)).all()
    assert np.bincount(annotations.class_indices, minlength=5).min() > 12
    assert np.diff(annotations.offsets).min() >= 1


def test_hidden_margins_equal_exact_geometry_and_half_of_each_object_shows(annotations):
    expected = []
    for index in range(len(annotations)):
        figures = scenes._layout(3, index)
        polygons = [shapely.make_valid(shapely.Polygon(figure.outline * 192)) for figure in figures]
        for place in range(len(annotations.rows(index))):
            visible = polygons[place].difference(shapely.union_all(polygons[place + 1 :]))
            assert visible.area > 0.5 * polygons[place].area
            expected.append(abs(np.subtract(visible.bounds, polygons[place].bounds)))
    margins = scenes.hidden_margins(annotations)
    assert (abs(margins - expected) < 1).mean() > 0.98  # a hair-thin sliver may show in one and not in the other
    assert 0.05 < (margins > 2).mean() < 0.2


def test_pixels_lie_where_the_visible_edges_say(annotations):
    margins, errors = scenes.hidden_margins(annotations), []
    for index in range(len(annotations)):
        rows = annotations.rows(index)
        if (moons := rows[annotations.class_indices[rows] == annotations.classes.index("moon")]).size == 1:
            red, green, blue = load_image(annotations, index).astype(int).transpose(2, 0, 1)
            ys, xs = np.nonzero((blue - green > 65) & (red - green > 20))
            visible = annotations.boxes[moons[0]] + margins[moons[0]] * [1, 1, -1, -1]
            errors.append(visible - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
    assert len(errors) > 8
    assert abs(np.median(errors, axis=0)).max() < 1
