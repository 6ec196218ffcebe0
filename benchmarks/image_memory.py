"""The memory that reading a Parquet file with embedded images takes, for a growing number of images.

    python benchmarks/image_memory.py --images 200 2000

Each size is read in a new process, as `rollgrove plan` reads it. The file has one row group, which is the worst case.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
from PIL import Image

_SIDE = 256
# Parquet is read a page at a time. By default, pyarrow puts at least 1,024 values into a page, however large they are.
_IMAGES_PER_PAGE = 16


def write_rows(path: Path, num_images: int) -> None:
    random = np.random.default_rng(0)
    rows = []
    for _ in range(num_images):
        encoded = io.BytesIO()
        Image.fromarray(random.integers(256, size=(_SIDE, _SIDE, 3), dtype=np.uint8)).save(encoded, "BMP")
        rows.append({"prompt": "What is it?", "answer": "noise", "image": {"bytes": encoded.getvalue(), "path": None}})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, write_batch_size=_IMAGES_PER_PAGE)


def measure(model: str, warm_up: Path, path: Path) -> tuple[int, int]:
    """Return the bytes that the process has gained at its peak, and at the end."""
    from rollgrove import load_config
    from rollgrove.preflight.inputs import load_inputs
    from rollgrove.preflight.user_objects import UserObjects

    def load(file: Path) -> object:
        settings = {"model.path": model, "data.train": str(file), "reward.functions": "exact"}
        config = load_config({}, settings | {"model.processor_kwargs": {"do_image_splitting": False}})
        return load_inputs(config, UserObjects(), training=True)

    load(warm_up)
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    _inputs = load(path)
    is_done.set()
    sizes.append(process.memory_info().rss)
    return max(sizes) - sizes[0], sizes[-1] - sizes[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=int, nargs="+", default=[200, 2000])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        os.environ["HF_ASSETS_CACHE"] = name
        warm_up = Path(name, "warm-up.parquet")
        path = Path(name, "rows.parquet")
        write_rows(warm_up, 2)
        for num_images in options.images:
            write_rows(path, num_images)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak, held = pool.submit(measure, options.model, warm_up, path).result()
            size = path.stat().st_size
            print(f"{num_images:,} images, {size / 1e6:,.0f} MB: peak +{peak / 1e6:.0f} MB, end +{held / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
