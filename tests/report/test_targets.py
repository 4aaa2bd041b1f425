import pytest

from lookalike.errors import LookalikeError
from lookalike.report.clusters import check_target
from lookalike.report.page import check_report_folder


@pytest.mark.parametrize("check", [check_target, check_report_folder])
def test_pictures_are_not_written_among_the_images_through_a_link(check, tmp_path):
    (data := tmp_path / "data").mkdir()
    (link := tmp_path / "link").symlink_to(data)
    for out, source in ((link / "out", data), (data / "out", link)):
        with pytest.raises(LookalikeError, match="among the images"):
            check(out, str(source), False)
    check(tmp_path / "out", str(link), False)
