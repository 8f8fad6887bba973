"""Where the benchmarks and tests find the public measurements that benchmarks/data.md lists."""

import os
from pathlib import Path

PUBLIC_DATA = Path(os.environ.get("TRAINCAST_DATA", Path(__file__).parents[2] / "shared/data"))
