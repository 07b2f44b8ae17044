from matplotlib.text import Text

from eval.output import plots


def test_logarithmic_axes_have_plain_numbers_and_labels_stay_text(tmp_path):
    figure = plots.lines({"": plots.Series([1, 2], [0.2, 3000])}, "$\\x$", "x", "y", log="y")
    plots.save_figure(figure, tmp_path / "a.png")  # as a formula, the title would raise
    texts = {text.get_text() for text in figure.findobj(Text)}
    assert {"1", "10", "1,000"} <= texts
    assert {text for text in texts if "$" in text} == {"$\\x$"}
