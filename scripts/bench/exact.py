"""The fastest exact kernels, so that an approximation is credited only with what it adds to them.

ONNX Runtime and OpenVINO are timed if they are installed: pip install onnx onnxruntime openvino.
"""

import argparse
import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kattn
from bench.timing import heading, race, row
from kattn.methods.refined.indexing import new_table
from kattn.ops.clusters import attend_clusters, table_type
from kattn.runtime import new_output

CPU = torch.device("cpu")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lengths", nargs="+", type=int, default=[8192])
    parser.add_argument("--heads", type=int, default=4)


def rounded(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None = None) -> Tensor:
    """Refined's kernel on its 16-bit tables, with every key."""
    scale, out = scale or query.shape[3] ** -0.5, new_output(query, value.shape[3])
    table = new_table(table_type(query, key, value), query[0, : key.shape[1], :1] * scale, key[0], value[0], 1.0)
    table.append(key[0], value[0])
    stops = None if is_causal else torch.full((query.shape[2],), table.length)
    attend_clusters(query[0], table, None, None, out[0], scale=scale, stops=stops)
    return out


def _onnx_runtime(tensors: list[Tensor], is_causal: bool) -> Callable[[], Tensor]:
    import onnxruntime
    from onnx import TensorProto, helper

    heads, names = tensors[0].shape[1], ["query", "key", "value"]
    inputs = {name: x.transpose(1, 2).flatten(2).numpy() for name, x in zip(names, tensors)}
    options = {"domain": "com.microsoft", "num_heads": heads, "unidirectional": int(is_causal)}
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, inputs["key"].shape) for name in (*names, "out")]
    graph = helper.make_graph(
        [helper.make_node("MultiHeadAttention", names, ["out"], **options)], "attention", ends[:3], ends[3:]
    )
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it would slow its rivals
    model = helper.make_model(graph, opset_imports=versions, ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: torch.from_numpy(session.run(None, inputs)[0]).unflatten(2, (heads, -1)).transpose(1, 2)


def _openvino(tensors: list[Tensor], is_causal: bool, precision: str) -> Callable[[], Tensor]:
    import openvino
    from openvino import opset13

    ends = [opset13.parameter(list(x.shape), openvino.Type.f32) for x in tensors]
    model = openvino.Model([opset13.scaled_dot_product_attention(*ends, causal=is_causal)], ends)
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    return lambda: torch.from_numpy(compiled([x.numpy() for x in tensors], share_inputs=True)[0])


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    title = f"Exact attention against SDPA in fp32, with its error; {arguments.heads} heads of 64"
    heading(title, CPU, ["kernel", "tokens", "bidirectional", "causal"])
    for length in arguments.lengths:
        tensors, cells = [torch.randn(1, arguments.heads, length, 64) * size for size in (3, 1, 1)], {}
        halves = [x.bfloat16() for x in tensors]
        for is_causal in (False, True):
            runners: dict[str, Any] = {
                "sdpa": functools.partial(F.scaled_dot_product_attention, *tensors, is_causal=is_causal),
                "SDPA, bf16": functools.partial(F.scaled_dot_product_attention, *halves, is_causal=is_causal),
                "kattn, fp32": functools.partial(kattn.attention, *tensors, "exact", is_causal=is_causal),
                "kattn, 16 bits": functools.partial(rounded, *tensors, is_causal),
            }
            if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
                runners["ONNX Runtime"] = _onnx_runtime(tensors, is_causal)
            for precision in ("f32", "bf16") if importlib.util.find_spec("openvino") else ():
                runners[f"OpenVINO, {precision}"] = _openvino(tensors, is_causal, precision)
            outs = {name: runner() for name, runner in runners.items()}
            seconds = race(runners, CPU)
            for name in itertools.islice(runners, 1, None):
                error = (outs[name] - outs["sdpa"]).norm() / outs["sdpa"].norm()
                cells.setdefault(name, []).append(f"{seconds['sdpa'] / seconds[name]:.2f}× ({error:.0e})")
        for name, figures in cells.items():
            row([name, f"{length:,}", *figures])
