"""`--help` fits the terminal width; advanced options appear only in `--help-all`."""

from dataclasses import fields

import pytest

from mpilin.cli.train import parse_arguments
from mpilin.options.declare import format_flag
from mpilin.options.training import Options


def capture_help(capsys, *arguments):
    with pytest.raises(SystemExit):
        parse_arguments(arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize("terminal_width", [60, 80, 160])
def test_help_is_short_and_fits_terminal_width(capsys, monkeypatch, terminal_width):
    monkeypatch.setenv("COLUMNS", str(terminal_width))
    short_help = capture_help(capsys, "--help")
    full_help = capture_help(capsys, "--help-all")
    assert terminal_width - 20 < max(map(len, full_help.splitlines())) <= terminal_width
    assert (
        max(map(len, short_help.splitlines())) <= terminal_width
        and len(short_help.splitlines()) < len(full_help.splitlines()) / 2
    )
    assert "--cv" in short_help and "--help-all" in short_help and "--rho" not in short_help
    assert [field.name for field in fields(Options) if format_flag(field.name) not in full_help] == []
    assert full_help.index("--cv K") < full_help.index("--rho")


def test_hidden_options_are_parsed():
    assert parse_arguments(["data.h5", "--solver", "admm", "--rho", "2"])[1].rho == 2
