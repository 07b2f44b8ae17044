import pytest

from tam.support.configs import MAX_BYTES, read_yaml
from tam.support.errors import TamError
from tam.support.files import read_text


@pytest.mark.parametrize("size", [None, MAX_BYTES + 1])
def test_a_config_that_is_missing_or_too_large_is_not_called_invalid_yaml(tmp_path, size):
    path = tmp_path / "run.yaml"
    if size:
        path.write_text("#" * size)
    with pytest.raises(TamError) as unread:
        read_text(path, MAX_BYTES)
    with pytest.raises(TamError) as refused:
        read_yaml(str(path))
    assert str(refused.value) == str(unread.value)
