import pytest

from scripts.environment import choose_line


@pytest.mark.parametrize(
    ("platform", "version"),
    [
        (("Linux", "x86_64", ("glibc", "2.36")), "1.16"),
        (("Linux", "x86_64", ("glibc", "2.39")), "1.21"),
        (("Linux", "x86_64", ("glibc", "2.100")), "1.21"),
        (("Darwin", "arm64", ("", "")), "1.21"),
    ],
)
def test_the_newest_line_that_runs(platform, version):
    assert choose_line(*platform).version == version


@pytest.mark.parametrize(
    ("platform", "reason"),
    [
        (("Linux", "aarch64", ("glibc", "2.41")), "no wheels for Linux on aarch64"),
        (("Windows", "AMD64", ("", "")), "WSL"),
        (("Linux", "x86_64", ("", "")), "needs glibc"),
    ],
)
def test_where_no_line_runs_it_says_why(platform, reason):
    with pytest.raises(SystemExit, match=reason):
        choose_line(*platform)
