"""drain3, the usual library for learning log patterns, as a peer of `condense`.

Install it with `pip install --no-deps drain3 jsonpickle`. It is not among the `dev` dependencies because it pins
cachetools 4.2.1, and the sidecar needs a later one. It also runs on the later one.
"""

import importlib.util
import time

INSTALLED = importlib.util.find_spec("drain3") is not None


def first_of_each_cluster(lines: list[str]) -> tuple[list[str], float]:
    """The lines that open a cluster in a fresh miner with the default settings, and the CPU seconds that it took."""
    from drain3 import TemplateMiner
    from drain3.template_miner_config import TemplateMinerConfig

    miner = TemplateMiner(config=TemplateMinerConfig())
    began = time.process_time()
    kept = [line for line in lines if miner.add_log_message(line)["change_type"] == "cluster_created"]
    return kept, time.process_time() - began
