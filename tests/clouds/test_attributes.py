"""Colour, intensity and coordinate systems: as files hold them, and as a merged cloud keeps them."""

import io
import json
import struct

import laspy
import numpy as np
import pye57
import pytest
from hypothesis import given
from hypothesis import strategies as st
from photos import cli
from pypcd4 import Encoding, PointCloud
from scipy.spatial.transform import Rotation

from foveal import UsageError
from foveal.clouds.files import read_cloud, write_ply
from foveal.clouds.merge import Part, Summary, suffix_for, write_merged

GENERATOR = np.random.default_rng(0)
COUNT = 840
POINTS = GENERATOR.uniform([2, 1, -2], [12, 7, 1], (COUNT, 3)).round(3)
COLOURS = GENERATOR.integers(256, size=(COUNT, 3))
COUNTS = GENERATOR.integers(1, 2000, size=COUNT)
FRACTIONS = GENERATOR.random(COUNT).round(3)
FAR = np.array([637_000, 5_849_000, 40])
WKT = 'PROJCS["ETRS89 / UTM zone 32N",AUTHORITY["EPSG","25832"]]'
UTM_KEYS = struct.pack("<12H", 1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 25832)
STILL = np.eye(4)


def text(*columns, head="", delimiter=" "):
    rows = io.StringIO()
    np.savetxt(rows, np.column_stack(columns), "%.10g", delimiter)
    return (head + rows.getvalue()).encode()


def ply(form, kind, colours, intensity):
    names = ["x", "y", "z", "red", "green", "blue", "scalar_Intensity"]
    kinds = ["double"] * 3 + [kind] * 3 + ["float"]
    properties = "".join(f"property {kind} {name}\n" for kind, name in zip(kinds, names, strict=True))
    head = f"ply\nformat {form} 1.0\nelement vertex {COUNT}\n{properties}end_header\n"
    if form == "ascii":
        return text(POINTS, colours, intensity, head=head)
    row = struct.Struct(f">3d3{'H' if kind == 'ushort' else 'f'}f")
    return head.encode() + b"".join(row.pack(*a, *b, c) for a, b, c in zip(POINTS, colours, intensity, strict=True))


def pcd(encoding):
    packed = PointCloud.encode_rgb(COLOURS.astype(np.uint8))
    rows = np.column_stack([POINTS.astype("f"), FRACTIONS.astype("f"), packed])
    PointCloud.from_xyzirgb_points(rows).save(file := io.BytesIO(), encoding)
    return file.getvalue()


def las(points=POINTS, point_format=3, scale=0.001, records=(), extra=(), **attributes):
    header = laspy.LasHeader(version="1.4" if point_format > 5 else "1.2", point_format=point_format)
    header.scales, header.offsets = [scale] * 3, points.min(axis=0).round()
    header.vlrs.extend(laspy.VLR("LASF_Projection", number, record_data=data) for number, data in records)
    header.add_extra_dims([laspy.ExtraBytesParams(name, "f4") for name in extra])
    data = laspy.LasData(header)
    data.x, data.y, data.z = points.T
    for name, values in attributes.items():
        data[name] = values
    data.write(file := io.BytesIO())
    return file.getvalue()


def channels(colours):
    return dict(zip(("red", "green", "blue"), colours.T, strict=True))


def colours_of(attributes):
    return np.column_stack([attributes[name] for name in ("red", "green", "blue")])


PCD_HEAD = "FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH 840\nHEIGHT 1\nPOINTS 840\nDATA ascii\n"
PTX_HEAD = "20\n42\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"
FILES = {
    "bytes.las": (las(intensity=COUNTS, **channels(COLOURS)), None, COLOURS, COUNTS),
    "words.las": (las(**channels(COLOURS * 256)), None, COLOURS * 256, None),
    "black.las": (las(intensity=COUNTS), None, None, COUNTS),
    "text.ply": (ply("ascii", "uchar", COLOURS, FRACTIONS), None, COLOURS, FRACTIONS),
    "words.ply": (ply("binary_big_endian", "ushort", COLOURS * 257, COUNTS), None, COLOURS * 257, COUNTS),
    "floats.ply": (ply("binary_big_endian", "float", COLOURS / 255, COUNTS), None, COLOURS, COUNTS),
    "packed.pcd": (pcd(Encoding.BINARY_COMPRESSED), None, COLOURS, FRACTIONS),
    "number.pcd": (text(POINTS, COLOURS @ [65536, 256, 1], head=PCD_HEAD), None, COLOURS, None),
    "kitti.bin": (np.column_stack([POINTS, FRACTIONS]).astype("<f4").tobytes(), None, None, FRACTIONS),
    "ring.bin": (np.column_stack([COLOURS[:, 0], POINTS, COUNTS]).astype("<f4").tobytes(), "rxyzi", None, COUNTS),
    "named.csv": (text(COUNTS, POINTS, COLOURS, head="Intensity;X;Y;Z;R;G;B\n", delimiter=";"), None, COLOURS, COUNTS),
    "spaced.txt": (text(POINTS, COUNTS, COLOURS, head="X Y Z Scalar field R G B\n"), None, None, None),
    "fields.txt": (text(POINTS, COLOURS[:, ::-1], COUNTS), "xyzbgri", COLOURS, COUNTS),
    "four.xyz": (text(POINTS, COUNTS), None, None, COUNTS),
    "six.xyz": (text(POINTS, COLOURS), None, COLOURS, None),
    "normals.xyz": (text(POINTS, COLOURS / 255), None, None, None),
    "fractions.xyzrgb": (text(POINTS, COLOURS / 255), None, COLOURS, None),
    "leica.pts": (text(POINTS, COUNTS - 2048, COLOURS, head="840\n"), None, COLOURS, COUNTS - 2048),
    "leica.ptx": (text(POINTS, FRACTIONS, COLOURS, head=PTX_HEAD), None, COLOURS, FRACTIONS),
    "grey.ptx": (text(POINTS, FRACTIONS, head=PTX_HEAD), None, None, FRACTIONS),
}


@pytest.mark.parametrize("name", FILES)
def test_colour_and_intensity_are_read_only_when_asked_for(name, tmp_path):
    content, fields, colours, intensity = FILES[name]
    (path := tmp_path / name).write_bytes(content)
    cloud, bare = read_cloud(path, fields, with_attributes=True), read_cloud(path, fields)
    assert np.allclose(cloud.points, POINTS) and np.array_equal(cloud.points, bare.points) and not bare.attributes
    assert ("red" in cloud.attributes, "intensity" in cloud.attributes) == (colours is not None, intensity is not None)
    assert colours is None or np.array_equal(colours_of(cloud.attributes), colours)
    assert intensity is None or np.allclose(cloud.attributes["intensity"], intensity)


def test_a_dropped_point_takes_its_attributes_along_and_a_blank_cell_drops_no_point(tmp_path):
    head = "x,y,z,r,g,b,intensity\nnan,1,1,9,9,9,9\n1,2,3,,,,n/a\n4,5,6 # a note\n"
    (path := tmp_path / "a.csv").write_bytes(text(POINTS, COLOURS, COUNTS, head=head, delimiter=","))
    cloud = read_cloud(path, with_attributes=True)
    assert np.allclose(cloud.points, [[1, 2, 3], [4, 5, 6], *POINTS])
    assert np.array_equal(colours_of(cloud.attributes), [[128] * 3, [128] * 3, *COLOURS])
    assert np.array_equal(cloud.attributes["intensity"], [np.nan, np.nan, *COUNTS], equal_nan=True)


def merged(folder, files, transforms=None, warn=pytest.fail):
    """The path of the file that holds the `files`, each a name and its content, in the frame of the first."""
    parts = []
    for at, (name, content) in enumerate(files.items()):
        (path := folder / name).write_bytes(content)
        summary = Summary.of(read_cloud(path, with_attributes=True))
        parts.append(Part(path, summary, transforms[at] if transforms else STILL, at + 1))
    suffix = suffix_for(parts[0].path, parts[0].summary)
    with (out := folder / f"merged{suffix}").open("w+b") as file:
        write_merged(file, suffix, parts, parts[0].summary, lambda path: read_cloud(path, None, True), warn)
    return out


def vertices(path):
    head, _, body = path.read_bytes().partition(b"end_header\n")
    kinds = {"uchar": "u1", "int": "<i4", "float": "<f4", "double": "<f8"}
    lines = [line.split() for line in head.decode().splitlines()]
    rows = np.frombuffer(body, [(words[2], kinds[words[1]]) for words in lines if words[0] == "property"])
    assert ["element", "vertex", str(len(rows))] in lines
    return rows


def pose(degrees, shift):
    return np.block([[Rotation.from_euler("zx", degrees, degrees=True).as_matrix(), np.c_[shift]], [0, 0, 0, 1]])


def test_las_keeps_the_frames_system_and_every_scans_fields(tmp_path):
    classes, times, angles = COUNTS % 32, FRACTIONS * 1e8, COUNTS % 60 - 30
    own = {"classification": classes, "gps_time": times, "point_source_id": COUNTS, "return_number": COUNTS % 7}
    files = {
        "a.las": las(POINTS + FAR, records=[(34735, UTM_KEYS)], scan_angle_rank=angles, **own, **channels(COLOURS)),
        "b.las": las(POINTS, 7, extra=["range", "nx"], range=COUNTS, nx=FRACTIONS, **own, **channels(COLOURS * 256)),
        "c.bin": FILES["kitti.bin"][0],
        "d.las": las(point_format=6, intensity=COUNTS, scan_angle=angles * 500),
    }
    turn = pose([70, 20], FAR + 30)
    result = laspy.read(merged(tmp_path, files, [STILL, turn, turn, turn]))
    assert result.header.point_format.id == 3 and not result.header.global_encoding.wkt
    assert [(key.id, key.value_offset) for key in result.header.vlrs[0].geo_keys] == [(1024, 1), (3072, 25832)]
    assert np.array_equal(result.xyz[:COUNT], laspy.read(tmp_path / "a.las").xyz)
    assert np.abs(result.xyz[COUNT:] - np.tile(POINTS @ turn[:3, :3].T + FAR + 30, (3, 1))).max() < 0.00051
    for name, values in own.items():
        assert np.array_equal(result[name], [*values, *values, *[name == "return_number"] * COUNT, *[0] * COUNT])
    assert np.array_equal(colours_of(result), [*COLOURS * 257, *COLOURS * 256, *[[32768] * 3] * 2 * COUNT])
    assert np.allclose(result.intensity[2 * COUNT :], [*FRACTIONS * COUNTS.max(), *COUNTS], atol=0.51)
    assert np.array_equal(result.scan_angle_rank, [*angles, *[0] * 2 * COUNT, *angles * 3])
    assert np.array_equal(result.scan, np.repeat([1, 2, 3, 4], COUNT))
    assert list(result.point_format.extra_dimension_names) == ["range", "scan"]
    assert np.array_equal(result["range"][COUNT : 2 * COUNT], COUNTS)


def test_a_class_that_the_frames_format_cannot_hold_widens_it(tmp_path):
    files = {"a.laz": las(**channels(COLOURS)), "b.las": las(point_format=6, classification=COUNTS % 200)}
    result = laspy.read(merged(tmp_path, files))
    assert result.header.are_points_compressed and result.header.point_format.id == 7
    assert np.array_equal(result.classification[COUNT:], COUNTS % 200)
    assert np.array_equal(colours_of(result)[:COUNT], COLOURS)
    assert np.array_equal(result.point_source_id, np.repeat([1, 2], COUNT))


@given(st.floats(-180, 180), st.floats(-1e7, 1e7), st.sampled_from([1e-2, 1e-4, 1e-6]))
def test_no_distance_overflows_las(tmp_path_factory, degrees, distance, scale):
    files = {"a.las": las(POINTS + FAR, scale=scale), "b.las": las(scale=scale)}
    turn, warnings = pose([degrees, 10], FAR + distance), []
    result = laspy.read(merged(tmp_path_factory.mktemp("far"), files, [STILL, turn], warnings.append))
    first, second = (POINTS / scale).round() * scale, laspy.read(io.BytesIO(files["b.las"])).xyz
    expected = np.array([*first + FAR, *second @ turn[:3, :3].T + turn[:3, 3]])
    assert (np.abs(result.xyz - expected) <= 0.51 * result.header.scales + scale).all()
    assert bool(warnings) == (result.header.scales > scale).any() == (np.ptp(expected, axis=0) > 2**32 * scale).any()


@pytest.mark.parametrize(("shift", "precision"), [(5, "<f4"), (637_000, "<f8")])
def test_ply_has_doubles_only_where_they_are_needed(shift, precision, tmp_path):
    files = {name: FILES[name][0] for name in ("text.ply", "words.las", "normals.xyz")}
    rows = vertices(merged(tmp_path, files, [pose([0, 0], [shift, 0, 0])] * 3))
    assert rows["x"].dtype == precision and np.abs(rows["x"] - np.tile(POINTS[:, 0] + shift, 3)).max() < 1e-5
    assert np.array_equal(colours_of(rows), [*COLOURS, *COLOURS, *[[128] * 3] * COUNT])
    assert np.allclose(rows["intensity"], [*FRACTIONS, *[0] * 2 * COUNT])
    assert np.array_equal(rows["scan"], np.repeat([1, 2, 3], COUNT))


@pytest.mark.parametrize("system", [WKT, "EPSG:25832"])
def test_an_e57_with_a_coordinate_system_becomes_laz(system, tmp_path):
    lib = pye57.libe57
    image = lib.ImageFile(str(path := tmp_path / "source.e57"), "w")
    image.root().set("coordinateMetadata", lib.StringNode(image, system))
    image.root().set("data3D", scans := lib.VectorNode(image, True))
    fields = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), (POINTS + FAR).T, strict=True))
    fields |= dict(zip(("colorRed", "colorGreen", "colorBlue"), COLOURS.T * 257, strict=True))
    fields |= {"intensity": FRACTIONS, "cartesianInvalidState": COUNTS % 2}
    fields = {name: np.ascontiguousarray(values, float) for name, values in fields.items()}
    prototype, buffers = lib.StructureNode(image), lib.VectorSourceDestBuffer()
    for name, values in fields.items():
        prototype.set(name, lib.FloatNode(image, 0.0))
        buffers.append(lib.SourceDestBuffer(image, name, values, COUNT, True, True))
    scans.append(scan := lib.StructureNode(image))
    scan.set("points", points := lib.CompressedVectorNode(image, prototype, lib.VectorNode(image, True)))
    (writer := points.writer(buffers)).write(COUNT)
    writer.close()
    image.close()

    result, is_valid = laspy.read(merged(tmp_path, {"a.e57": path.read_bytes()})), COUNTS % 2 == 0
    record = result.header.vlrs[0]
    assert record.string == WKT if system == WKT else record.geo_keys[1].value_offset == 25832
    assert result.header.global_encoding.wkt == (system == WKT)
    assert np.abs(result.xyz - (POINTS + FAR)[is_valid]).max() < 1e-4
    assert np.array_equal(colours_of(result), COLOURS[is_valid] * 257)
    assert np.allclose(result.intensity / 65535, FRACTIONS[is_valid], atol=1e-4)


def test_a_scan_that_changes_before_it_is_written_is_refused(tmp_path):
    write_ply(path := tmp_path / "a.ply", POINTS)
    part = Part(path, Summary.of(read_cloud(path)), STILL)
    write_ply(path, POINTS[1:])
    with pytest.raises(UsageError, match=r"a\.ply changed"):
        write_merged(io.BytesIO(), ".ply", [part], part.summary, read_cloud, pytest.fail)


@pytest.mark.parametrize("as_list", [False, True])
def test_predict_draws_the_source_with_its_attributes_in_the_targets_system(as_list, runs, tmp_path):
    source, target, out = tmp_path / "source.las", tmp_path / "target.las", tmp_path / "out"
    source.write_bytes(las(point_format=7, intensity=COUNTS, classification=COUNTS % 9, **channels(COLOURS)))
    target.write_bytes(las(POINTS + FAR, 6, records=[(2112, WKT.encode())]))
    write_ply(bare := tmp_path / "bare.ply", POINTS)
    (tmp_path / "pairs.txt").write_text(f"{source}\t{target}\n{bare}\t{bare}\n")
    inputs = ["--pairs", tmp_path / "pairs.txt"] if as_list else [source, target]
    assert cli("predict", runs["register"], *inputs, "--out", out, "--draw") == 0

    stored = json.loads((out / ("transforms.json" if as_list else "transform.json")).read_text())
    transform = np.array((stored[0] if as_list else stored)["transform"])
    stem = out / ("aligned/0001" if as_list else "aligned")
    rows, result = vertices(stem.with_suffix(".ply")), laspy.read(stem.with_suffix(".las"))
    assert result.header.vlrs[0].string == WKT and np.array_equal(result.classification, COUNTS % 9)
    for drawn, points in ((rows, np.column_stack([rows[axis] for axis in "xyz"])), (result, result.xyz)):
        assert np.abs(points - POINTS @ transform[:3, :3].T - transform[:3, 3]).max() < 0.001
        assert np.array_equal(colours_of(drawn), COLOURS) and np.array_equal(drawn["intensity"], COUNTS)
    assert sorted(path.name for path in out.glob("aligned/0002.*")) == ["0002.jpg", "0002.ply"] * as_list


@pytest.mark.parametrize("name", ["aerial_1_2.laz", "plane_utm.laz", "strip_1_4.las"])
def test_a_real_las_file_passes_through_unchanged(name, real_data, tmp_path):
    before = laspy.read(path := real_data("cloud-forms") / name)
    after = laspy.read(merged(tmp_path, {name: path.read_bytes()}))
    before.point_source_id = np.maximum(before.point_source_id, 1)  # one that is unused gets the scan's number
    assert all(np.array_equal(before[each], after[each]) for each in before.point_format.dimension_names)
    assert np.array_equal(before.xyz, after.xyz)
    assert before.header.global_encoding.value == after.header.global_encoding.value
    old, new = (
        [each.record_data_bytes() for each in data.header.vlrs if each.user_id == "LASF_Projection"]
        for data in (before, after)
    )
    assert old == new
