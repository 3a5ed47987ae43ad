# Tasks run in order, each on a fresh machine. If one fails, the rest are cancelled.
name: pipeline
---
name: prepare
run: echo "preparing as $SKYPILOT_TASK_ID"
---
name: flaky
resources:
  job_recovery:
    max_restarts_on_errors: 2
run: |
  echo "attempt $STOKER_ATTEMPT"
  [ "$STOKER_ATTEMPT" -ge 2 ]
---
name: report
event_callback: echo "$TASK_NAME is $JOB_STATUS"
run: echo finished
