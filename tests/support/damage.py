"""The ways in which disks and interrupted copies damage a file."""

import os
from pathlib import Path


def write_zeros(path, position=0.5):
    size = path.stat().st_size
    start = int(size * position)
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(min(size - start, max(16, size // 20))))


def write_zeros_at_start(path):
    write_zeros(path, position=0)


def cut_off(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGES = [write_zeros, write_zeros_at_start, cut_off, Path.unlink]


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def file_contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
