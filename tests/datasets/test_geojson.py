import numpy as np
import pytest
from label_files import HEIGHT, WIDTH, block, build, corners, expected, objects_of, photo, said, stripes

from foveal.base.errors import UsageError
from foveal.datasets import Need
from foveal.datasets.convert import convert
from foveal.datasets.reader import read_labelled

rasterio = pytest.importorskip("rasterio")
warp = pytest.importorskip("rasterio.warp")
features = pytest.importorskip("rasterio.features")

UTM = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
ORIGIN = rasterio.Affine(2, 0, 400_000, 0, -2, 5_300_000)
HOUSE, YARD, SHED = (1, 1, 7, 7), (3, 3, 5, 5), (9, 2, 11, 4)


def write_map(path, left=0, transform=ORIGIN):
    """A tile that starts `left` pixels east of the origin."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shifted = rasterio.Affine(*transform[:2], transform.c + 2 * left, *transform[3:6])
    with rasterio.open(path, "w", "GTiff", WIDTH, HEIGHT, 3, "EPSG:32633", shifted, "uint8") as file:
        file.write(np.asarray(photo(path.name)).transpose(2, 0, 1))


def in_metres(points):
    return [(ORIGIN.c + 2 * x, ORIGIN.f - 2 * y) for x, y in points]


def in_degrees(points):
    return np.transpose(warp.transform("EPSG:32633", "EPSG:4326", *np.transpose(in_metres(points)))).tolist()


def feature(*rings, system=in_degrees, **properties):
    """A polygon from the edges of its outline and of its holes."""
    closed = [system([*corners(*edges), list(edges[:2])]) for edges in rings]
    return {"type": "Feature", "properties": properties, "geometry": {"type": "Polygon", "coordinates": closed}}


def collection(*listed, **more):
    return {"type": "FeatureCollection", **more, "features": list(listed)}


def read_one(root, content, need=Need.MASKS, **files):
    write_map(root / "a.tif")
    return read_labelled(build(root, {"a.geojson": content, **files}), need=need)


@pytest.mark.parametrize(("system", "more"), [(in_degrees, {}), (in_metres, {"crs": UTM})])
def test_holes_and_parts_land_on_their_pixels_and_convert_keeps_them(tmp_path, system, more):
    both = feature(HOUSE, YARD, system=system, label="house", score=0.5)
    shed = feature(SHED, system=system)["geometry"]["coordinates"]
    both["geometry"] = {"type": "MultiPolygon", "coordinates": [both["geometry"]["coordinates"], shed]}
    data = read_one(tmp_path / "data", collection(both, **more))
    truth = expected(("house", block(*HOUSE) & ~block(*YARD) | block(*SHED)))
    assert (data.format, objects_of(data), data.findings.warnings) == ("geojson", truth, [])
    boxes = read_labelled(tmp_path / "data", need=Need.BOXES).images[0].read_labels().objects
    assert (boxes.xyxy.tolist(), boxes.score.tolist()) == ([[1, 1, 11, 7]], [0.5])
    convert(tmp_path / "data", "coco", tmp_path / "out")
    assert objects_of(read_labelled(tmp_path / "out")) == truth


def test_polygons_that_rasterio_traces_on_a_turned_map_give_its_mask_back(tmp_path):
    turned = rasterio.Affine(1.6, 1.2, 400_000, 1.2, -1.6, 5_300_000)
    mask = np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.7
    traced = features.shapes(mask.astype(np.uint8), mask, connectivity=8, transform=turned)
    write_map(tmp_path / "a.tif", transform=turned)
    listed = [{"type": "Feature", "properties": None, "geometry": geometry} for geometry, _ in traced]
    data = read_labelled(build(tmp_path, {"a.geojson": collection(*listed, crs=UTM)}))
    assert np.array_equal(data.images[0].read_labels().class_map, mask)


def test_one_layer_is_clipped_to_each_map(tmp_path):
    for number in range(5):
        write_map(tmp_path / f"tile_{number}.tif", number * WIDTH)
    across, last, beyond = feature((9, 1, 15, 7), (11, 3, 13, 5)), feature((37, 0, 47, 2)), feature((0, 20, 4, 24))
    data = read_labelled(build(tmp_path, {"roofs.geojson": collection(across, last, beyond)}))
    assert [objects_of(data, at) for at in range(len(data.images))] == [
        expected(("object", block(9, 1, 12, 7) & ~block(11, 3, 12, 5))),
        expected(("object", block(0, 1, 3, 7) & ~block(0, 3, 1, 5))),
        [],
        expected(("object", block(1, 0, 11, 2))),
    ]
    assert sorted(data.findings.facts["skipped"].values()) == [["1 of roofs.geojson"], ["tile_4.tif"]]


def test_layers_are_classes_if_those_are_listed(tmp_path):
    write_map(tmp_path / "north.tif")
    write_map(tmp_path / "east.tif", WIDTH)
    build(tmp_path, {"house.geojson": collection(feature(HOUSE)), "shed.geojson": collection(feature(SHED))})
    assert read_labelled(tmp_path).classes == ["background", "object"]
    data = read_labelled(build(tmp_path, {"classes.txt": "shed\nhouse"}))
    assert objects_of(data) == expected(("house", block(*HOUSE)), ("shed", block(*SHED)))


def test_spacenet_names_and_properties(tmp_path):
    fields = {"name": "None", "type": "None", "Shape_Area": 0.0, "partialBuilding": 0.0}
    for number, listed in [(1, [feature(HOUSE, OBJECTID=1, **fields), feature(SHED, OBJECTID=2, **fields)]), (12, [])]:
        write_map(tmp_path / f"RGB-PanSharpen/RGB-PanSharpen_AOI_2_Vegas_img{number}.tif")
        build(tmp_path, {f"geojson/buildings/buildings_AOI_2_Vegas_img{number}.geojson": collection(*listed)})
    data = read_labelled(tmp_path)
    assert (objects_of(data), objects_of(data, 1)) == (
        expected(("object", block(*HOUSE)), ("object", block(*SHED))),
        [],
    )


@pytest.mark.parametrize(
    ("first", "second", "files", "classes"),
    [
        ({"fid": 1, "landuse": "farm", "by": "Ada"}, {"fid": 2, "landuse": "wood", "by": "Ada"}, {}, "farm wood"),
        ({"class_id": 1, "class_name": "farm"}, {"class_id": 2, "class_name": "wood"}, {}, "farm wood"),
        ({"class": 7.0}, {"class": 9}, {"classes.txt": "7 farm\n9 wood"}, "farm wood"),
        ({"date": "2020-01-02", "name": "Town hall"}, {"date": "2021-03-04", "name": None}, {}, "object object"),
    ],
)
def test_which_property_is_the_class(tmp_path, first, second, files, classes):
    data = read_one(tmp_path, collection(feature(HOUSE, **first), feature(SHED, **second)), **files)
    assert [name for name, _ in objects_of(data)] == classes.split()


@pytest.mark.parametrize("is_map", [False, True])
def test_qupath_counts_in_pixels(tmp_path, is_map):
    def annotation(edges, **more):
        return feature(edges, system=list, objectType="annotation", name="mine", **more)

    listed = [
        annotation((0, 0, 12, 8)),
        annotation(HOUSE, classification={"name": "Tumor", "color": [200, 0, 0]}),
        annotation(YARD, classification={"name": "Ignore*"}),
        annotation(SHED, classification={"names": ["Stroma", "Positive"]}),
    ]
    build(tmp_path, {"a.tif": None, "b.tif": None, "a.tif.geojson": listed, "b.tif.geojson": []})
    if is_map:
        write_map(tmp_path / "a.tif")
    data = read_labelled(tmp_path)
    assert objects_of(data) == expected(("Tumor", block(*HOUSE) & ~block(*YARD)), ("Stroma: Positive", block(*SHED)))
    assert 'Polygons with no "classification" are skipped (1)' in said(data.findings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (collection(feature(HOUSE, system=in_metres)), r"all lie outside.*give it \"crs\".*EPSG::32633"),
        (collection(feature(HOUSE, system=lambda each: np.fliplr(in_degrees(each)).tolist())), "longitude before"),
        (collection(feature(HOUSE, system=list)), "could be pixels"),
        (collection(feature((500, 500, 510, 510))), "another area"),
        (collection({"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 2]}}), "no polygons"),
        (collection({"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [[1, 2]]}}), "feature 1"),
        (collection(feature(HOUSE), crs={"properties": {"name": "EPSG:1"}}), "coordinate system"),
        (collection(feature(HOUSE), crs={"properties": {"name": "other.prj"}}), "is no name"),
    ],
)
def test_labels_that_cannot_be_placed_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=rf"a\.geojson.*{message}"):
        read_one(tmp_path, content)


def test_degrees_are_not_taken_for_the_pixels_of_a_photo(tmp_path):
    speck = feature((3.0001, 4.0001, 3.0002, 4.0002), system=list)
    with pytest.raises(UsageError, match=r"a\.png does not say where it lies"):
        read_labelled(build(tmp_path, {"a.png": None, "a.geojson": speck}))


@pytest.mark.parametrize(("name", "fix"), [("roofs.shp", "GeoJSON"), ("a_seg.npy", "save the masks as PNG")])
def test_labels_that_are_not_read_say_how_to_export_them(tmp_path, name, fix):
    with pytest.raises(UsageError, match=f"{name} is not read.*{fix}"):
        read_labelled(build(tmp_path, {"a.png": None, name: b""}))


def test_masks_are_read_before_an_outline_of_their_area(tmp_path):
    files = {"images/a.png": None, "masks/a.png": stripes(0, 1), "area.geojson": collection(feature(HOUSE))}
    for need in (Need.PIXELS, Need.BOXES):
        assert read_labelled(build(tmp_path, files), need=need).format == "masks"
