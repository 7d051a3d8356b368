"""Finds the TrainingJobs that a release shows its users."""

import re


def shown_jobs(release):
    """The YAML of each, by where it stands: in examples/, or in a code block of the docs."""
    texts = {path.relative_to(release.root): path.read_text() for path in release.root.glob("examples/**/*.yaml")}
    for page in (release.root / "README.md", *release.root.glob("docs/*.md")):
        blocks = re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        texts |= {f"{page.name}, block {number}": block for number, block in enumerate(blocks, start=1)}
    jobs = {str(place): text for place, text in texts.items() if re.search("(?m)^kind: TrainingJob", text)}
    assert jobs
    return jobs
