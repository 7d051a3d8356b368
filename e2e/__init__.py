"""Tests of the whole product on a real cluster, and the harness that provides one. See docs/development.md."""
