"""From a job and a folder to their manifests, with an account of what was shipped and what was not."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from steadystep_operator.cli.submission.archive import MAX_PACKED_BYTES, pack
from steadystep_operator.cli.submission.checks import check_requirements, check_script, has_requirements
from steadystep_operator.cli.submission.folder import select, size_text
from steadystep_operator.cli.submission.manifests import Manifests, code_of, with_code
from steadystep_operator.plurals import count

_NAMES_SHOWN = 8


def with_folder(given: Manifests, folder: Path, job_file: Path, say: Callable[[str], None]) -> Manifests:
    selection = select(folder, job_file)
    warnings = [*check_script(given.spec.trainer_container(), selection), *check_requirements(selection)]
    archive = pack(selection)
    manifests = with_code(given, archive, installs=has_requirements(selection))
    size = f"{size_text(len(archive.packed))} of at most {size_text(MAX_PACKED_BYTES)}"
    say(f"Packed {count(len(selection.files), 'file')} as the code {code_of(manifests.spec)}: {size}.")
    for line in (*_left_out(selection.left_out), *(f"warning: {warning}" for warning in warnings)):
        say(line)
    return manifests


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(" ".join(name.split()) for name in names[:_NAMES_SHOWN]) + more


def _left_out(reasons: Mapping[str, str]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"Left out ({reason}): {some_of(names)}"
