"""Copies of a checkpoint that compute NaN or infinity, by default for two tokens only."""

import shutil
from math import nan

from safetensors.torch import load_file, save_file

BAD = 2  # no random prompt has this token, nor token 0, with which steps are padded


def damaged(model, folder, name="model.embed_tokens.weight", rows=(0, BAD), value=nan):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    for file in folder.glob("*.safetensors"):
        if name in (tensors := load_file(file)):
            tensors[name][list(rows)] = value
            save_file(tensors, file, {"format": "pt"})
            return folder
    raise KeyError(name)
