"""Turns an adapter that peft saved into what other trainers, or a failed save, leave."""

import io
import json
import pickle
import zipfile

import numpy as np
from safetensors.numpy import load_file, save_file

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 1234\n"


def edit_config(folder, name=CONFIG, **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def edit_tensors(folder, change, name=WEIGHTS):
    tensors = change(load_file(folder / name))
    save_file({key: np.ascontiguousarray(values) for key, values in tensors.items()}, folder / name, {"format": "pt"})


def drop_tensors(folder, part_of_key):
    edit_tensors(folder, lambda tensors: {key: values for key, values in tensors.items() if part_of_key not in key})


def _pushed(value):
    """Returns the opcodes that push a plain value."""
    return pickle.dumps(value, protocol=2)[2:-1]


def torch_save(tensors, file):
    """Writes float32 arrays in the format of torch.save, without torch."""
    content = io.BytesIO()
    content.write(b"\x80\x02}")
    with zipfile.ZipFile(file, "w") as archive:
        for number, (key, values) in enumerate(tensors.items()):
            values = np.ascontiguousarray(values, np.float32)
            archive.writestr(f"archive/data/{number}", values.tobytes())
            storage = b"(" + _pushed("storage") + b"ctorch\nFloatStorage\n" + _pushed(str(number))
            storage += _pushed("cpu") + _pushed(values.size) + b"tQ"
            view = _pushed(0) + _pushed(values.shape) + _pushed(tuple(stride // 4 for stride in values.strides))
            hooks = _pushed(False) + b"ccollections\nOrderedDict\n)R"
            content.write(_pushed(key) + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + hooks + b"tRs")
        archive.writestr("archive/data.pkl", content.getvalue() + b".")
        archive.writestr("archive/version", "3\n")


def as_pickle(folder):
    torch_save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


def as_zero3_leaves_it(folder):
    """The largest tensors were not gathered."""
    tensors = load_file(folder / WEIGHTS)
    largest = max(values.size for values in tensors.values())
    edit_tensors(folder, lambda _: {key: v if v.size < largest else v.ravel()[:0] for key, v in tensors.items()})
    as_pickle(folder)


def as_mlx(folder, layers, **config):
    """`layers` counts the model's last layers, which have LoRA."""
    peft = json.loads((folder / CONFIG).read_text())

    def mlx_key(key):
        return key.removeprefix(PREFIX).replace("lora_A.weight", "lora_a").replace("lora_B.weight", "lora_b")

    edit_tensors(folder, lambda tensors: {mlx_key(key): values.T for key, values in tensors.items()})
    (folder / WEIGHTS).rename(folder / "adapters.safetensors")
    parameters = {"rank": peft["r"], "scale": peft["lora_alpha"] / peft["r"], "dropout": 0.0}
    mlx = {"model": peft.get("base_model_name_or_path"), "fine_tune_type": "lora", "num_layers": layers}
    (folder / CONFIG).write_text(json.dumps(mlx | {"lora_parameters": parameters} | config))


def as_tinker(folder):
    """The adapter must have LoRA on lm_head."""
    edit_tensors(
        folder, lambda tensors: {k.replace(".lm_head.", ".model.unembed_tokens."): v for k, v in tensors.items()}
    )
    edit_config(folder, target_modules="all-linear")


def quantise(model):
    """Makes a model's folder look as bitsandbytes leaves it, with packed bytes in the place of its linear weights."""

    def packed(tensors):
        return {key: np.zeros((v.size // 2, 1), np.uint8) if "_proj" in key else v for key, v in tensors.items()}

    edit_tensors(model, packed, "model.safetensors")
    edit_config(model, "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
