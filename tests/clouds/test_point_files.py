"""Point files with more fields than x, y and z, as scanners, survey programs and spreadsheets write them."""

import re
import struct
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import foveal
from foveal import UsageError
from foveal.clouds.files import read_cloud, write_ply

GENERATOR = np.random.default_rng(0)
# 840 points, so that the size of a raw file fits any number of fields.
SCAN = GENERATOR.uniform([2, 1, -2], [12, 7, 1], (840, 3)).astype("<f4")
SURVEY = GENERATOR.uniform(0, 50, (40, 3)).round(3) + np.array([637000, 5849000, -20])
INTENSITY, RING, COLOURS = (
    GENERATOR.integers(256, size=840),
    np.arange(840) % 32,
    GENERATOR.integers(256, size=(840, 3)),
)
NORMALS = Rotation.from_quat(GENERATOR.normal(size=(840, 4))).as_matrix()[:, 0]
TURN, SHIFT = Rotation.from_euler("zx", [70, 20], degrees=True), np.array([500.0, -30, 4])


def rows(template, points=SURVEY):
    return "".join(template.format(n=n, x=x, y=y, z=z) + "\n" for n, (x, y, z) in enumerate(points.round(3), 1))


def read(path, content, fields=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_cloud(path, fields).points


def raw(*columns, dtype="<f4"):
    return np.column_stack(columns).astype(dtype).tobytes()


MORE_FIELDS = {
    "none": [],
    "intensity": [INTENSITY / 255],
    "zeros": [0 * RING],
    "intensity and ring": [INTENSITY, RING],
    "colours": [COLOURS],
    "normals": [NORMALS],
    "intensity and colours": [INTENSITY / 255, COLOURS],
    "normals and colours": [NORMALS, COLOURS],
}


@pytest.mark.parametrize("name", MORE_FIELDS)
def test_a_raw_scan_shows_how_many_fields_it_has(name, tmp_path):
    assert np.array_equal(read(tmp_path / "a.bin", raw(SCAN, *MORE_FIELDS[name])), SCAN)


def test_a_raw_scan_that_does_not_show_it_is_refused_until_fields_says(tmp_path):
    values = GENERATOR.random((303, 5)).astype("<f4")
    with pytest.raises(UsageError, match=r"505 points of 3 fields \(--fields xyz\) or 303 points of 5 .*xyzii\)"):
        read(tmp_path / "a.bin", raw(values))
    assert np.array_equal(read_cloud(tmp_path / "a.bin", "ixyzi").points, values[:, 1:4])


def test_generated_points_of_one_range_are_read_as_kitti_has_them(tmp_path):
    values = np.random.default_rng(0).random((315, 4)).astype("<f4")
    assert np.array_equal(read(tmp_path / "a.bin", raw(values)), values[:, :3])


TEXTS = {
    "north first": "Point,North,East,Elev\n" + rows("{n},{y},{x},{z}"),
    "letters": "P;N;E;Z;D\n" + rows("CP{n};{y};{x};{z};oak").replace(".", ","),
    "x before n": "n,x,y,z\n" + rows("{n},{x},{y},{z}"),
    "a quoted comma": "Code,Easting [m],Northing [m],Height [m]\n" + rows('"oak, 12",{x},{y},{z}'),
    "numbers in a description": "Point,North,East,Elev,Code\n" + rows('{n},{y},{x},{z},12" pipe 3 4 #2'),
    "normals first": "x_normal,y_normal,z_normal,pos_x,pos_y,pos_z\n" + rows("0,0,1,{x},{y},{z}"),
    "paraview": '"Scalars","Points:0","Points:1","Points:2"\n' + rows("7,{x},{y},{z}"),
    "cloudcompare": "//X Y Z Scalar field\n40\n" + rows("{x} {y} {z} 0.5"),
    "a comment": "# t x y z\n" + rows("0.5,{x},{y},{z}"),
    "joined": "".join("x|y|z\n" + rows("{x}|{y}|{z}", half) for half in np.split(SURVEY, 2)) + "\x1a",
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_header_says_which_columns_are_x_y_and_z(name, tmp_path):
    assert np.allclose(read(tmp_path / "a.csv", TEXTS[name]), SURVEY, rtol=0, atol=1e-6)
    assert np.allclose(read_cloud(tmp_path / "a.csv", "zyx").points, SURVEY, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (rows("{n},{y},{x},{z},tree"), "PNEZD"),
        (rows("{n}.0 {x} {y} {z}"), "pxyz"),
        (rows("S{n} {x} {y} {z}"), "penz"),
        ('"x" "y" "z"\n' + rows('"{n}" {x} {y} {z}'), "pxyz"),
        ("Point ID X Y Z Code\n" + rows("{n} {x} {y} {z} 5"), "pxyz"),
    ],
    ids=["pnezd", "numbers as floats", "named points", "row names", "a name with a space"],
)
def test_numbered_points_without_a_fitting_header_need_fields(text, fields, tmp_path):
    with pytest.raises(UsageError, match=r"--fields pnez.*--fields penz"):
        read(tmp_path / "a.txt", text)
    assert np.allclose(read_cloud(tmp_path / "a.txt", fields).points, SURVEY, rtol=0, atol=1e-6)


@pytest.mark.parametrize("points", [SURVEY.round(), np.array([[x, 0.5, x * x / 8] for x in range(40)])])
def test_a_whole_x_is_no_point_number(points, tmp_path):
    points = points[np.argsort(points[:, 0])]
    assert np.array_equal(read(tmp_path / "a.xyz", rows("{x:.0f} {y:.10g} {z:.10g} 9", points)), points)


def test_a_spreadsheets_error_is_a_dropped_point_and_no_comment(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z\n#N/A,1,2\n" + rows("{x},{y},{z}") + "#DIV/0!,1,2\n")
    assert read_cloud(tmp_path / "a.csv").dropped == 2


def test_pts_and_ptx_give_all_their_scans(tmp_path):
    scans = ["20\n" + rows("{x} {y} {z} -712 255 0 0", half) for half in np.split(SURVEY, 2)]
    assert np.allclose(read(tmp_path / "a.pts", "".join(scans)), SURVEY, rtol=0, atol=1e-6)

    def ptx(matrix):
        axes = "".join(f"{x} {y} {z}\n" for x, y, z in matrix[[3, 0, 1, 2]])
        pose = "".join(f"{x} {y} {z} {int(at == 3)}\n" for at, (x, y, z) in enumerate(matrix))
        return f"6\n7\n{axes}{pose}0 0 0 0.5\n{rows('{x} {y} {z} 0.5')}0 0 0 0.5\n"

    text = ptx(np.eye(4, 3)) + ptx(np.vstack([TURN.as_matrix().T, SHIFT]))
    assert np.allclose(read(tmp_path / "a.ptx", text), [*SURVEY, *TURN.apply(SURVEY) + SHIFT], rtol=0, atol=1e-6)
    with pytest.raises(UsageError, match="promises 42 points, and it holds 41"):
        read(tmp_path / "a.ptx", text.removesuffix("0 0 0 0.5\n"))


VERTICES = "element vertex 840\nproperty float x\nproperty float y\nproperty float z\n"
FACES = "element face {}\nproperty list uchar int vertex_indices\n"
MIXED = struct.pack("<B3iB4i", 3, 0, 1, 2, 4, 0, 1, 2, 3)
VIEWS = b"".join(point.tobytes() + bytes([at % 3]) + bytes(4 * (at % 3)) for at, point in enumerate(SCAN))
PLYS = {
    "no faces": (VERTICES + "element face 0\nelement camera 1\nproperty float view_px\n", raw(SCAN) + bytes(4)),
    "an empty list of faces": (VERTICES + FACES.format(0), raw(SCAN)),
    "mixed faces": (VERTICES + FACES.format(2), raw(SCAN) + MIXED),
    "faces first": (FACES.format(2) + VERTICES, MIXED + raw(SCAN)),
    "a last newline": (VERTICES, raw(SCAN) + b"\n"),
    "a list for each vertex": (VERTICES + "property list uint8 uint32 view_indices\n", VIEWS),
}


def ply(header, body):
    return f"ply\nformat binary_little_endian 1.0\n{header}end_header\n".encode() + body


@pytest.mark.parametrize("name", PLYS)
def test_a_ply_gives_its_vertices_whatever_else_it_has(name, tmp_path):
    assert np.array_equal(read(tmp_path / "a.ply", ply(*PLYS[name])), SCAN)


def write_e57(path, *scans):
    """Each scan is its fields and its pose, whose numbers are stored in the order given."""
    pye57 = pytest.importorskip("pye57")
    lib = pye57.libe57
    with pye57.E57(str(path), "w") as file:
        image = file.image_file

        def structure(values):
            node = lib.StructureNode(image)
            for name, value in values.items():
                node.set(name, structure(value) if isinstance(value, dict) else lib.FloatNode(image, float(value)))
            return node

        for fields, pose in scans:
            scan = structure({"pose": pose} if pose else {})
            points = lib.CompressedVectorNode(image, structure(dict.fromkeys(fields, 0)), lib.VectorNode(image, True))
            scan.set("points", points)
            file.data3d.append(scan)
            arrays, buffers = file.make_buffers(fields, len(SCAN))
            for name, values in fields.items():
                arrays[name][:] = values
            writer = points.writer(buffers)
            writer.write(len(SCAN))
            writer.close()


def test_an_e57_gives_the_valid_points_of_all_its_scans_in_one_frame(tmp_path):
    x, y, z = SCAN.T.astype(float)
    ranges = np.sqrt(x * x + y * y + z * z)
    cartesian = {"cartesianX": x, "cartesianY": y, "cartesianZ": z, "cartesianInvalidState": RING % 3}
    spherical = {
        "sphericalRange": ranges,
        "sphericalAzimuth": np.arctan2(y, x),
        "sphericalElevation": np.arcsin(z / ranges),
    }
    pose = {
        "rotation": dict(zip("xyzw", TURN.as_quat(), strict=True)),
        "translation": dict(zip("xyz", SHIFT, strict=True)),
    }
    write_e57(path := tmp_path / "a.e57", (cartesian, None), (spherical, pose))
    assert np.allclose(read_cloud(path).points, [*SCAN[RING % 3 == 0], *TURN.apply(SCAN) + SHIFT])
    with pytest.raises(UsageError, match=r"a\.e57 cannot be read as a cloud"):
        read(path, path.read_bytes()[:-1500])
    assert path.exists()


def test_an_e57_without_its_extra_gets_the_install_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pye57", None)
    with pytest.raises(UsageError, match=re.escape("pip install 'foveal[e57]'")):
        read(tmp_path / "a.e57", "ASTM-E57")


MILLIMETRES = GENERATOR.integers(3000, size=(40, 3))
REFUSED = {
    "cut.bin": (raw(SCAN, INTENSITY, RING)[:-16], "5 fields, and its 4,196 numbers end within a point"),
    "double.bin": (raw(SURVEY, dtype="<f8"), "32-bit floats"),
    "project.bin": (b"CCB2" + bytes(60), "a CloudCompare project"),
    "grid.asc": ("ncols 3\nnrows 40\n" + rows("{x} {y} {z}"), "an Esri grid"),
    "scan.fls": ("x", "a FARO scan"),
    "degrees.csv": ("lat,lon,alt\n" + rows("{x},{y},{z}"), "latitudes and longitudes"),
    "no-z.csv": ("time,x,y,depth\n" + rows("0.5,{x},{y},{z}"), "does not show which columns"),
    "thousands.tsv": (rows("{x:,}\t{y:,}\t{z:,}", MILLIMETRES), "group thousands"),
    "both-marks.tsv": (rows("{x:.0f}\t1,234\t{z}"), "group thousands"),
    "utf-16.xyz": (rows("{x} {y} {z}").encode("utf-16-le"), "not UTF-8"),
    "late.xyz": (rows("{x} {y} {z}", SCAN) + "\n1 2\n" + rows("{x} {y} {z}"), "line 842: '1 2'"),
    "long.ply": (ply(VERTICES, raw(SCAN, RING)), "longer than its header says"),
    "flat.ply": (ply(VERTICES.replace(" z", " u"), raw(SCAN)), "no element vertex with"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_would_be_misread_is_refused_by_name(name, tmp_path):
    with pytest.raises(UsageError, match=f"{name}.*{REFUSED[name][1]}"):
        read(tmp_path / name, REFUSED[name][0])


def test_check_stops_at_two_readings_and_takes_fields(tmp_path):
    (tmp_path / "east.csv").write_text(rows("{n},{y},{x},{z},kerb", SCAN))
    write_ply(tmp_path / "west.ply", SURVEY)
    with pytest.raises(UsageError, match=r"east\.csv.*--fields pnez"):
        foveal.check("register", tmp_path)
    with pytest.raises(UsageError, match="--fields takes a letter for each field"):
        foveal.check("register", tmp_path, fields="pne")
    assert foveal.check("register", tmp_path, fields="pnezd").facts["scenes"][0]["scans"] == 2


def test_check_names_files_of_a_kind_that_is_not_read(tmp_path):
    (tmp_path / "a.RCS").touch()
    with pytest.raises(UsageError, match=r"a\.RCS \(an Autodesk ReCap file\)"):
        foveal.check("register", tmp_path)
    write_ply(tmp_path / "b.ply", SCAN)
    assert any("1 file of another kind" in warning for warning in foveal.check("register", tmp_path).warnings)


@pytest.mark.parametrize(("folder", "count"), [("nuscenes-bin", 960), ("e57", 600)])
def test_ordinary_scans_have_their_points(folder, count, real_data):
    scene = real_data("ordinary-files") / folder / "scene"
    assert [(row["scans"], row["points"]) for row in foveal.check("register", scene).facts["scenes"]] == [(2, count)]
    x = read_cloud(min(scene.iterdir())).points[:, 0]
    assert (x.min(), x.max()) == pytest.approx((2, 12), abs=0.1)
