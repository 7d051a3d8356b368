"""Steadystep in the loops of other frameworks. Each module imports its framework; this package imports none."""

import os

from steadystep.contract import env


def _refuse_in_place() -> None:
    """At import, since the framework would soon fail with an error about MASTER_ADDR that helps nobody."""
    if env.AGENT in os.environ and env.job_settings(os.environ).resize_strategy == "InPlace":
        from steadystep.training.base.errors import Refusal
        from steadystep.training.link.opening import refusals_reported

        with refusals_reported():
            raise Refusal("spec.resizeStrategy: a framework's loop cannot be resized in place. Set it to Relaunch.")


_refuse_in_place()
