from types import SimpleNamespace

import pytest

from common.errors import UserError
from common.settings import DataSettings
from common.studies.compare import _data_of


def runs_on(*paths):
    return [SimpleNamespace(data=DataSettings(data=str(path))) for path in paths]


def test_one_folder_under_several_names_is_one_data_set(tmp_path):
    for name in ("parts", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "parts")
    names = tmp_path / "parts", tmp_path / "other/../parts", tmp_path / "link"
    assert _data_of(runs_on(*names), None) == [tmp_path / "parts"]
    with pytest.raises(UserError, match="different data"):
        _data_of(runs_on(tmp_path / "parts", tmp_path / "other"), None)
