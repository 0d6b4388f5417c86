import pytest

from flowprofile.stream.activity.polygons import FULL_FRAME_POLYGON, rasterize_polygons


def test_a_polygon_covers_its_area():
    triangle = rasterize_polygons([((0, 0), (1, 0), (0, 0.5))], (200, 400))
    assert triangle.mean() == pytest.approx(0.25, abs=0.01)
    assert triangle[5, 300] and not triangle[150, 5]


def test_overlapping_polygons_do_not_cancel():
    assert rasterize_polygons([FULL_FRAME_POLYGON] * 2, (9, 7)).all()


def test_a_subpixel_polygon_covers_one_pixel():
    assert rasterize_polygons([((0.999, 0.999), (1, 0.999), (1, 1))], (9, 7)).sum() == 1
