import matplotlib
import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from secure_dbfed.report.drawing import image, styled


@pytest.fixture(autouse=True)
def only_matplotlibs_own_fonts(monkeypatch):
    own = [f for f in fontManager.ttflist if f.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(fontManager, "ttflist", own)


def drawn(name, kind="png"):
    with styled():
        figure = Figure(figsize=(2, 1))
        figure.legend(figure.subplots().plot([0]), [name])
    return image(figure, kind)


def test_a_name_that_no_font_can_draw_is_told(caplog):
    drawn("Zürich, ε\nМосква")  # noqa: RUF001
    assert "汉族".encode() in drawn("汉族", "svg")
    assert not caplog.messages
    drawn("汉族")
    assert "No installed font can draw '汉族'" in caplog.text


def test_another_installed_font_draws_what_the_default_lacks(caplog):
    # Of matplotlib's own fonts, only STIX has these. As boxes they would look alike.
    assert drawn("Ⓐ") != drawn("Ⓑ")
    assert not caplog.messages
