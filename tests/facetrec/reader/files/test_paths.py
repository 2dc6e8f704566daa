import pytest
from upath import UPath

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.files.paths import list_files
from facetrec.reader.parsing.converter import read_file
from facetrec.schema.columns import REVIEWS


@pytest.fixture(params=["local", "url"])
def directory(request, tmp_path):
    directory = UPath(tmp_path if request.param == "local" else f"memory://bucket/{tmp_path.name}") / "_exports"
    for name in ["b.csv", "a [1].csv", "day/c.csv", "_SUCCESS", ".hidden.csv", "_log/d.csv"]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user,item,rating\nu,a,3\n")
    return directory


@pytest.mark.parametrize(
    ("paths", "expected_names"),
    [
        ([""], ["a [1].csv", "b.csv", "c.csv"]),
        (["*"], ["a [1].csv", "b.csv", "c.csv"]),
        (["b.csv", "*.csv"], ["a [1].csv", "b.csv"]),
        (["*/c.csv", "a [1].csv"], ["a [1].csv", "c.csv"]),
    ],
)
def test_directories_and_globs_expand_to_sorted_visible_files(directory, paths, expected_names):
    source = Source(path=[f"{directory}/{path}" for path in paths])
    files = list_files(source)
    assert [file.name for file in files] == expected_names
    assert all(len(next(read_file(file, source, REVIEWS)).rows) == 1 for file in files)


@pytest.mark.parametrize("path", ["absent.csv", "*.tsv"])
def test_path_without_files_raises(directory, path):
    with pytest.raises(InputError, match="There is no file at"):
        list_files(Source(path=f"{directory}/{path}"))
