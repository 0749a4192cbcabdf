#!/usr/bin/env bash
# Test and time everything on a GPU, without the network, the most telling parts first. It ends within 9.5 minutes.
#
#   scripts/check_gpu.sh [MODEL_FOLDER --image FILE]   also times Refined on that model's activations; or --text FILE
#   DEVICE=cpu scripts/check_gpu.sh ...                rehearses every line on small inputs
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=.${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
device=${DEVICE:-cuda} failed=0 end=$((SECONDS + 560))
workers=$(python -c "import xdist; print('-n auto')" 2>/dev/null)
if [ "$device" = cpu ]; then
    export TRITON_INTERPRET=1
    lengths=4096 long=4096 heads=1 short=(--lengths 128 --cases performer)
    chosen=(-k "reference or kernel or level") others=(-k "test_scale and flex")
else
    python -c "import torch; print(torch.cuda.get_device_name())" || exit
    lengths="16384 32768 131072" long=32768 heads=16 short=(--lengths 32768)
    chosen=(-m cuda) others=(-m cuda)
fi

# Each part has a process of its own, as an illegal access spoils all that follows it in one.
part() {
    local limit=$(($1 < end - SECONDS ? $1 : end - SECONDS))
    ((limit > 0)) && timeout -k 5 "$limit" "${@:2}" || { echo "FAILED, or out of time: ${*:2}"; failed=1; }
}
bench() { part "$1" python scripts/benchmark.py "${@:2}" --device "$device"; }
first=(tests/methods/test_tiles.py tests/test_triton.py)

bench 90 tiles --heads $heads --lengths $lengths
(($#)) && bench 70 activations "$@" --dtype bfloat16 --backend flex --lengths $lengths --every 4
part 130 python -m pytest -q $workers "${chosen[@]}" "${first[@]}"
for backend in torch triton; do
    bench 50 synthetic --dtype bfloat16 --heads $heads "${short[@]}" --patience 0.1 --backend $backend
done
bench 90 tiles --heads $heads --lengths $long --training
part 560 python -m pytest -q $workers "${others[@]}" "${first[@]/#/--ignore=}"
exit $failed
