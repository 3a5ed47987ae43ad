"""A user's program: it launches or cancels through the SDK, and answers once the call returns."""

import json
import sys
from itertools import pairwise

import stoker


def main() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        if "cancel" in request:
            job_id = request["cancel"]
            stoker.jobs.cancel(job_ids=[job_id])
        else:
            with stoker.Dag() as dag:
                tasks = [stoker.Task.from_yaml_config(task) for task in request["tasks"]]
                for earlier, later in pairwise(tasks):
                    earlier >> later
            name = request["launch"]
            (job_id,), _ = stoker.jobs.launch(dag, name=name, idempotency_key=name)
        print(job_id, flush=True)


if __name__ == "__main__":
    main()
