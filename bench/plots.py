"""Creation and output of figures."""

from contextlib import contextmanager


@contextmanager
def create_figure(path, size, dpi=110):
    """Yield a figure of `size` inches, and then save it to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(size, layout="constrained")
    yield figure
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=dpi)
