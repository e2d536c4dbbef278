"""Train the test model from scratch and write its checkpoint."""

import argparse
import logging
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from . import checkpoint
from .model import RecallModel
from .stages import STAGES
from .tokenizer import train_tokenizer
from .train import run_stage


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recall_model", description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--stage-dir", type=Path, help="save each finished stage here, and skip those already here"
    )
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.set_num_threads(1)  # The order of sums, and so the weights, depend on the thread count.
    torch.set_flush_denormal(True)  # Sharp attention makes denormals, which are slow.

    torch.manual_seed(args.seed)
    model = RecallModel()
    tokenizer = train_tokenizer()
    for stage in STAGES:
        saved = args.stage_dir and args.stage_dir / f"{args.seed}-{stage.name}.safetensors"
        if saved and saved.exists():
            model.load_state_dict(load_file(saved))
            continue
        run_stage(model, tokenizer, stage, args.seed)
        if saved:
            saved.parent.mkdir(parents=True, exist_ok=True)
            save_file(model.state_dict(), saved)
    checkpoint.save(model, tokenizer, args.out_dir)


if __name__ == "__main__":
    main()
