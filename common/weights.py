"""Reading files of tensors without running anything in them, and fetching pretrained ones."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError

HUB_FILE = "model.safetensors"
SAFE_TORCH = "2.10"  # before it, a crafted file could run code despite weights_only (CVE-2026-24747)


def load_safely(path: Path) -> Any:
    """The one call of `torch.load`. A bare clone runs without pip ever having checked PyTorch's version."""
    if torch.__version__ < SAFE_TORCH:
        raise UserError(f"PyTorch {torch.__version__} cannot open {path} safely: install 2.11 or later.")
    return torch.load(path, map_location="cpu", weights_only=True)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file that `pretrained=` names: .safetensors, or PyTorch's own."""
    from safetensors.torch import load_file

    if not path.is_file():
        raise UserError(f"pretrained={path}: there is no such file. Name one, or write pretrained=imagenet.")
    try:
        return load_file(path) if path.suffix == ".safetensors" else load_safely(path)
    except UserError:
        raise
    except Exception as error:  # the two readers each fail in their own ways
        raise UserError(f"pretrained={path}: this is not a file of weights ({type(error).__name__}).") from error


def fetch_from_hub(model: str) -> Path:
    """Once it is in the cache, the network is not asked again."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(model, HUB_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(model, HUB_FILE))
    except Exception as error:  # offline, refused, absent: the cure is the same
        raise UserError(
            f"Could not download {model} from huggingface.co ({type(error).__name__}). "
            f"Name a copy of its {HUB_FILE} with pretrained=FILE, or start from random weights with pretrained=none."
        ) from error
