"""Output folders that appear whole or not at all, and never replace anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ...errors import ThinklessError


def require_unused(folder: Path, but: str | None = None) -> None:
    if file := next((path for path in folder.parents if path.is_file()), None):
        raise ThinklessError(f"{folder} cannot be made, because {file} is a file. Choose another `output_dir`.")
    if folder.exists() and (not folder.is_dir() or any(path.name != but for path in folder.iterdir())):
        raise ThinklessError(f"{folder} exists and is not an empty folder. Choose another `output_dir`, or move it.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` if the block succeeds."""
    require_unused(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Inside a folder that exists, because it may be a mount point or the working directory.
    with TemporaryDirectory(prefix=".unfinished-", dir=folder if folder.exists() else folder.parent) as scratch:
        yield Path(scratch)
        folder.mkdir(exist_ok=True)
        for path in list(Path(scratch).iterdir()):
            path.rename(folder / path.name)
