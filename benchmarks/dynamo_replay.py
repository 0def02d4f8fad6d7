"""`python -m benchmarks.dynamo_replay TRACE WORKERS MODE...` replays a Mooncake trace offline, once for each mode.

It prints Dynamo's summaries as JSON. `benchmarks.reuse` runs it inside a private network, with Dynamo on its path.
"""

import json
import sys

from dynamo.replay import run_trace_replay


def main(trace: str, workers: str, *modes: str) -> None:
    reports = (
        run_trace_replay(trace, replay_mode="offline", router_mode=mode, num_workers=int(workers)) for mode in modes
    )
    json.dump([report.summary for report in reports], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
