"""Calls the `steadystep` command in this process, which is quicker than starting one."""

import contextlib
import io
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from steadystep_operator.cli.main import main


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str


def steadystep(*arguments: object) -> Outcome:
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["steadystep", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return Outcome(ending.value.code or 0, out.getvalue(), err.getvalue())
