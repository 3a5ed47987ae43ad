name: hello

envs:
  GREETING: Hello

run: |
  echo "$GREETING from job $STOKER_JOB_ID on $(hostname)."
  for step in 1 2 3; do
    echo "step $step of 3"
    sleep 0.3
  done
  echo done > result.txt
