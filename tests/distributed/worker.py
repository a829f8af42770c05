"""One rank: runs the scenarios, and writes a line of JSON as each one ends.

torchrun ... -m tests.distributed.worker FOLDER [part of a scenario's name ...]
"""

import datetime
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed import scenarios

PATIENCE = datetime.timedelta(seconds=60)


def main(folder, *wanted):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=PATIENCE)
    # A group of its own, so that a rank which has failed cannot pair up with a scenario's call.
    referee = dist.new_group(timeout=PATIENCE)
    with Path(folder, f"rank{dist.get_rank()}.jsonl").open("w") as report:
        for name, scenario, arguments in scenarios.collect():
            if wanted and not any(part in name for part in wanted):
                continue
            torch.manual_seed(0)
            failure = None
            try:
                scenario(**arguments)
            except BaseException:
                failure = traceback.format_exc()
            print(json.dumps([name, failure]), file=report, flush=True)
            dist.barrier(referee)
    # Tearing gloo down while a peer is still leaving its barrier can abort either process.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
