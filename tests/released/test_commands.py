"""A release's programs, extras and flags are all still there."""

import os
import re
import subprocess
import sys

from released.comparing import assert_kept
from released.releases import TODAY


def flags(text):
    """Each flag of a --help, with the choices and the default that it shows."""
    found = {}
    for entry in re.findall(r"^  -.*(?:\n {4,}\S.*)*", text, re.MULTILINE):
        usage, words = re.split(r" {2,}|\n", entry.strip())[0], " ".join(entry.split())
        choices = re.search(r"[\[{<](\w+(?:[|,]\w+)+)[\]}>]", usage)
        default = re.search(r"default: ([^\s\]);,]+)", words)
        facts = dict.fromkeys(re.split(r"[|,]", choices[1]) if choices else (), True)
        facts |= {"default": default[1] if default else None, "takes a value": bool(re.search(r" [^-]", usage))}
        found |= dict.fromkeys(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage), facts)
    assert "--help" in found
    return found


def test_the_programs_and_the_extras(release):
    for table in ("scripts", "optional-dependencies"):
        assert release.project[table].keys() <= TODAY.project[table].keys()


def test_the_flags_of_every_command(release):
    overview = release.steadystep("--help")
    commands = re.findall(r"^  (\w+)  ", overview.partition("Commands:\n")[2].partition("\n\n")[0], re.MULTILINE)
    assert "run" in commands

    def all_flags(tree):
        return {command: flags(tree.steadystep(*command.split(), "--help")) for command in ("", *commands)}

    assert_kept(all_flags(release), all_flags(TODAY))


def test_the_flags_of_the_bundled_trainer(release):
    def trainer_flags(tree):
        # It tells where each module was loaded from.
        command = [sys.executable, "-v", "-m", "steadystep.workloads.gpt", "--help"]
        done = subprocess.run(command, env=os.environ | tree.env, capture_output=True, text=True, check=True)
        assert re.search(rf"{re.escape(str(tree.root))}\S*/steadystep/workloads/gpt/", done.stderr)
        return flags(done.stdout)

    assert_kept(trainer_flags(release), trainer_flags(TODAY))
