import json

import laspy
import numpy as np
import pytest
from pypcd4 import Encoding, PointCloud

from foveal import UsageError
from foveal.clouds.files import read_cloud, write_ply
from foveal.clouds.poses import read_log

# Survey coordinates, which 32 bits would round to half a metre.
POINTS = np.random.default_rng(0).uniform(0, 50, (40, 3)).round(3) + np.array([637000, 5849000, -20])


def rows(template, ending="\n"):
    return "".join(template.format(*(f"{value:.3f}" for value in point)) + ending for point in POINTS)


PLY = (
    "ply\nformat ascii 1.0\ncomment é\nelement vertex 40\n"
    + "".join(f"property float {a}\n" for a in "xyz")
    + "end_header\n"
)
TEXTS = {
    "plain.xyz": rows("{} {} {}"),
    "extra.XYZ": "# made by a scanner\n\n" + rows("  {}\t{}\t{}\t17", "\r\n"),
    "counted.pts": "40\n" + rows("{} {} {} 9 255 0 0"),
    "bom.csv": '\ufeff"X","Y","Z"\n' + rows("{}, {}, {}") + ",,\n",
    "reordered.csv": "Site 4, north wall\n\nid,Z (m),Easting,Northing\n" + rows("7,{2},{0},{1}"),
    "german.csv": "x;y;z\n" + rows("{};{};{}").replace(".", ","),
    "commas.txt": rows("{} {} {}").replace(".", ","),
    "cloudcompare.asc": "//X,Y,Z,Intensity\n" + rows("{},{},{},0.5"),
    "text.ply": PLY + rows("{} {} {}"),
    "windows.ply": (PLY + rows("{} {} {}")).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it_reads_like_a_clean_file(name, tmp_path):
    (tmp_path / name).write_bytes(TEXTS[name].encode())
    assert np.abs(read_cloud(tmp_path / name).points - POINTS).max() < 1e-6


def write_las(path, points):
    header = laspy.LasHeader(point_format=3)
    header.scales, header.offsets = [0.001] * 3, points.min(axis=0)
    file = laspy.LasData(header)
    file.x, file.y, file.z = points.T
    file.write(path)


def write_pcd(path, points):
    PointCloud.from_points(points, ("x", "y", "z"), [np.float64] * 3).save(path, Encoding.BINARY)


WRITERS = {
    "a.ply": write_ply,
    "a.las": write_las,
    "a.laz": write_las,
    "a.npy": np.save,
    "columns.npy": lambda path, points: np.save(path, points.T),
    "a.npz": lambda path, points: np.savez(path, points=points, colours=points * 0),
    "a.pcd": write_pcd,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_binary_file_reads_whole_and_is_named_when_cut_short(name, tmp_path):
    WRITERS[name](path := tmp_path / name, POINTS)
    assert np.abs(read_cloud(path).points - POINTS).max() < 1e-6
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UsageError, match=name):
        read_cloud(path)


def test_points_with_nan_are_dropped_and_counted(tmp_path):
    scan = np.column_stack([POINTS - POINTS[0], np.ones(40)]).astype("<f4")
    scan[[3, 9], [0, 2]] = np.nan, np.inf
    scan.tofile(tmp_path / "000000.bin")
    cloud = read_cloud(tmp_path / "000000.bin")
    assert cloud.dropped == 2
    assert np.array_equal(cloud.points, np.delete(scan, [3, 9], axis=0)[:, :3])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.ply", "", "is empty"),
        ("a.xyz", "1 2 3\n4 5 6\n", "has 2 distinct points"),
        ("a.xyz", "1 2 3\n" * 99, "has 1 distinct point"),
        ("a.xyz", "nan nan nan\n" * 99, "besides 99 that are not finite"),
        ("a.xyz", rows("{} {} {}") + "1 2\n", "line 41"),
        ("a.csv", "x,y,z\nn/a,1,2\n" + rows("{},{},{}"), "line 2"),
        ("a.csv", '"1,377.5",1,2\n' + rows("{},{},{}"), "commas both"),
        ("a.csv", "name,size\n", "no row of x, y and z"),
        ("a.ply", PLY.replace("40", "9000000000"), "past the limit"),
        ("a.ply", PLY + "1 2 3\n", "a.ply cannot be read"),
        ("a.bin", "12345", "16 bytes"),
        ("a.doc", "x", "not a cloud file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_a_message(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read_cloud(tmp_path / name)


def test_real_files_have_the_counts_and_bounds_of_their_manifest(real_data):
    folder = real_data("cloud-forms")
    for name, facts in json.loads((folder / "manifest.json").read_text()).items():
        cloud = read_cloud(folder / name)
        assert (len(cloud.points), cloud.dropped) == (facts["finite_points"], facts["points"] - facts["finite_points"])
        assert np.abs([cloud.points.min(axis=0) - facts["min"], cloud.points.max(axis=0) - facts["max"]]).max() < 1e-3


def test_an_empty_log_is_refused(tmp_path):
    (tmp_path / "gt.log").touch()
    with pytest.raises(UsageError, match=r"gt\.log lists no pairs"):
        read_log(tmp_path / "gt.log", 4)
