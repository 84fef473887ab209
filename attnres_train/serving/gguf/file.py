"""Writes a GGUF file, with one tensor in memory at a time."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType, quants
from torch import Tensor

from attnres_train.data.tokenizer import Tokenizer
from attnres_train.huggingface.export import new_folder
from attnres_train.huggingface.weights import Weights
from attnres_train.serving.engines.llama_cpp import FILE, Architecture
from attnres_train.serving.gguf.tensors import GGUFTensor, gguf_tensors
from attnres_train.serving.gguf.tokenizer import tokenizer_keys
from attnres_train.serving.route import Served

_TYPES = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_Q8_BLOCK = 32  # values of a row that share a scale
_VALUES_AT_ONCE = 2**22  # quantizing makes several copies

log = logging.getLogger(__name__)


def write_gguf(
    weights: Weights, tokenizer: Tokenizer, route: Architecture, served: Served, dtype: str, out: Path
) -> None:
    wanted, file_type = _TYPES[dtype]
    own = route.keys(served) | {"context_length": weights.trained.context_length}
    keys = {f"{route.architecture}.{key}": value for key, value in own.items()}
    keys |= {
        "general.name": out.absolute().name,
        "general.file_type": int(file_type),
        "general.quantization_version": 2,
    }
    keys |= tokenizer_keys(weights.trained, tokenizer)
    tensors = [(tensor, _stored_type(tensor, wanted)) for tensor in gguf_tensors(weights, route, served)]
    if spared := [tensor.name for tensor, stored in tensors if tensor.is_matrix and stored != wanted]:
        log.warning(
            f"warning: {len(spared)} matrices, such as {spared[0]}, stay in bfloat16: q8_0 needs rows of a multiple of "
            f"{_Q8_BLOCK} values."
        )
    if "kda" in served.model.kinds and served.model.norm_eps != 1e-6:
        log.warning(
            f"warning: llama.cpp normalises KDA's keys with an epsilon of {served.model.norm_eps:g}, and training with "
            "1e-06, so its logits differ slightly. A run with model.norm_eps=1e-6 is served exactly."
        )
    with new_folder(out) as draft:
        writer = GGUFWriter(draft / FILE, route.architecture)
        for key, value in keys.items():
            _add_key(writer, key, value)
        for tensor, stored in tensors:
            size = math.prod(quants.quant_shape_to_byte_shape(tensor.shape, stored))
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, stored)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            assert writer.fout
            (file,) = writer.fout
            # The writer takes only whole tensors, and all experts of a layer are one.
            for tensor, stored in tensors:
                writer.write_padding(file, file.tell())
                for piece in tensor.pieces():
                    rows = piece.reshape(-1, tensor.shape[-1])
                    for some in rows.split(max(1, _VALUES_AT_ONCE // rows.shape[1])):
                        file.write(_encoded(some.contiguous(), stored).data)
            writer.write_padding(file, file.tell())
        finally:
            writer.close()


def _stored_type(tensor: GGUFTensor, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if not tensor.is_matrix:
        return GGMLQuantizationType.F32
    if wanted == GGMLQuantizationType.Q8_0 and tensor.shape[-1] % _Q8_BLOCK:
        return GGMLQuantizationType.BF16
    return wanted


def _encoded(rows: Tensor, stored: GGMLQuantizationType) -> Any:
    if stored == GGMLQuantizationType.BF16:
        return rows.bfloat16().view(torch.uint8).numpy()
    return quants.quantize(rows.numpy(), stored)


def _add_key(writer: GGUFWriter, key: str, value: Any) -> None:
    """llama.cpp checks each key's type. Its single numbers are unsigned, and those in arrays signed."""
    if type(value) is int:
        writer.add_uint32(key, value)
    elif isinstance(value, bytes):
        writer.add_array(key, value)
    else:
        writer.add_key_value(key, value, GGUFValueType.get_type(value))
