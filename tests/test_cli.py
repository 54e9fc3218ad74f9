import pytest

from softmaxx.cli import main


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("1000 1001 1002", "0.090030573 0.24472847 0.66524096"),
        ("-1002 -1.001e3 -1000", "0.090030573 0.24472847 0.66524096"),
        ("-inf --log 0 -20", "-inf -2.0611536e-09 -20"),
        ("0 2 4 --temperature 2", "0.090030573 0.24472847 0.66524096"),
    ],
)
def test_probabilities(words, printed, capsys):
    main(words.split())
    assert capsys.readouterr().out == printed + "\n"


def test_info(capsys):
    main(["info"])
    names = {line.split(":")[0] for line in capsys.readouterr().out.splitlines()}
    assert names >= {"softmaxx", "instruction set", "threads", "numba"}


@pytest.mark.parametrize(("words", "message"), [("", "required"), ("1 two", "two"), ("1 --temperature -1", "above 0")])
def test_bad_input(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err
