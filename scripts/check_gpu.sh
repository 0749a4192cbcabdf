#!/usr/bin/env bash
# Test and time everything on a GPU, without the network. Each part has a time limit; together they make 7.5 minutes.
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=.${PYTHONPATH:+:$PYTHONPATH}
python -c "import torch; print(torch.cuda.get_device_name())" || exit
failed=0
workers=$(python -c "import xdist; print('-n auto')" 2>/dev/null)
OMP_NUM_THREADS=1 timeout 270 python -m pytest -q -m cuda $workers || failed=1
for backend in torch triton; do
    echo "backend: $backend"
    timeout 90 python scripts/benchmark.py --device cuda --dtype bfloat16 --heads 16 --lengths 32768 --patience 0.1 \
        --cases performer causal-performer nystrom refined --backend $backend || failed=1
done
exit $failed
