# shellcheck shell=bash
# Counts primes, a thousand numbers at a time. In bash, since an image need not have Python.
state=$STOKER_CHECKPOINT_DIR/state
block=0 primes=0
[[ ! -e $state ]] || read -r block primes <"$state"
echo "attempt $STOKER_ATTEMPT begins after block $block"

# TERM is the preemption notice: finish the block, and leave.
trap 'noticed=1' TERM

while ((block < BLOCKS)); do
  found=0
  for ((n = block * 1000; n < (block + 1) * 1000; n++)); do
    for ((d = 2; d * d <= n && n % d; d++)); do :; done
    ((n < 2 || d * d <= n)) || ((++found))
  done
  ((primes += found, ++block))
  echo "block $block: $primes primes so far"
  echo "$block $primes" >"$state.draft" && mv "$state.draft" "$state"
  [[ $noticed ]] || sleep "$PAUSE"
  [[ ! $noticed ]] || exit 0
done
echo "$primes primes below $((BLOCKS * 1000))" | tee result.txt
