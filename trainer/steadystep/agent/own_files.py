"""Takes what a script has saved in its local folder to the job's object store."""

import shutil
from pathlib import Path

from steadystep.store import create_file, locate


def upload_folder(folder: Path, uri: str) -> None:
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            with path.open("rb") as file, create_file(locate(f"{uri.rstrip('/')}/{path.relative_to(folder)}")) as copy:
                shutil.copyfileobj(file, copy, 2**20)
