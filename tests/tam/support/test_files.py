"""Text as people save it."""

import pytest

from tam import TamError
from tam.support.text import decode


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_gives_the_same_text(encoding, mark):
    assert decode(f"{mark}A “ring”\r\n".encode(encoding), "file") == "A “ring”\n"


def test_an_encoding_that_cannot_be_told_is_refused_and_not_misread():
    with pytest.raises(TamError, match="no byte-order mark"):
        decode("“A ring”, she said".encode("utf-16-le"), "file")
