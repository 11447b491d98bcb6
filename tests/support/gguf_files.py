"""Writes GGUF files, and copies of them with a fault."""

import gguf
import ml_dtypes
import numpy as np


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tensor(writer, name, values, tensor_type):
    writer.add_tensor(name, gguf.quantize(values, tensor_type), raw_dtype=tensor_type)


def written(path, tensors=None, tensor_type="F32", kind="model"):
    """Writes a file that has only these tensors, and says that it is a Llama."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(kind)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if tensor_type == "F32" else f"MOSTLY_{tensor_type}"])
    for name, values in (tensors or {}).items():
        _add_tensor(writer, name, values, gguf.GGMLQuantizationType[tensor_type])
    _finish(writer)
    return path


def edited(source, target, keys=None, change=None):
    """Copies a file with other values for some keys, of which None removes one. `change` gives a tensor new values."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        value = (keys or {}).get(name, field.contents())
        if value is not None and name != "general.architecture" and not name.startswith("GGUF."):
            writer.add_key_value(name, value, field.types[0], sub_type=field.types[-1] if field.types[1:] else None)
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        new_values = change(tensor.name, values) if change else None
        if new_values is None:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        else:
            _add_tensor(writer, tensor.name, new_values.astype(np.float32), tensor.tensor_type)
    _finish(writer)
    return target


def merged_after_rounding(model, adapter, target, scale):
    """Adds an adapter's update to weights that are rounded already, and rounds them again to what they were in."""
    matrices = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(adapter).tensors}
    is_quantised = any(tensor.tensor_type.name == "Q8_0" for tensor in gguf.GGUFReader(model).tensors)

    def add_update(name, values):
        if f"{name}.lora_a" not in matrices:
            return None
        merged = values + scale * matrices[f"{name}.lora_b"] @ matrices[f"{name}.lora_a"]
        return merged if is_quantised else merged.astype(ml_dtypes.bfloat16)

    return edited(model, target, change=add_update)
