"""Classifies an image with ResNet-18, computed by ggml_core alone.

pip install huggingface_hub pillow safetensors
python examples/resnet18.py cat.jpg [--device cpu]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import ggml_core as gg
from ggml_core import ops

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES_FROM = "microsoft/resnet-50"  # the same 1000 ImageNet classes, with their names
SIDE, CROPPED_SHARE = 224, 0.95
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class ResNet18:
    def __init__(self, device: str | None = None) -> None:
        stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
        self.weights = {name: gg.tensor(values, device=device) for name, values in stored.items()}

    def __call__(self, images: gg.Tensor) -> gg.Tensor:
        """Logits `(N, 1000)` of normalized images `(N, 3, H, W)`."""
        x = ops.relu(self.normalize(self.convolve(images, "conv1", stride=2), "bn1"))
        x = ops.pool_2d(x, "max", kernel=3, stride=2, padding=1)
        for layer in (1, 2, 3, 4):
            x = self.block(x, f"layer{layer}.0", stride=1 if layer == 1 else 2)
            x = self.block(x, f"layer{layer}.1", stride=1)
        features = ops.mean(x.reshape(*x.shape[:2], -1))[..., 0]
        return features @ self.weights["fc.weight"].T + self.weights["fc.bias"]

    def block(self, x: gg.Tensor, name: str, stride: int) -> gg.Tensor:
        y = ops.relu(self.normalize(self.convolve(x, f"{name}.conv1", stride), f"{name}.bn1"))
        y = self.normalize(self.convolve(y, f"{name}.conv2", stride=1), f"{name}.bn2")
        if stride > 1:
            x = self.convolve(x, f"{name}.downsample.0", stride)
            x = self.normalize(x, f"{name}.downsample.1")
        return ops.relu(y + x)

    def convolve(self, x: gg.Tensor, name: str, stride: int) -> gg.Tensor:
        filters = self.weights[f"{name}.weight"]
        patches = ops.im2col(filters, x, stride=stride, padding=filters.shape[-1] // 2)
        return ops.mul_mat(filters.reshape(len(filters), -1), patches).transpose(0, 3, 1, 2)

    def normalize(self, x: gg.Tensor, name: str) -> gg.Tensor:
        gain, bias, mean, variance = (
            self.weights[f"{name}.{part}"].reshape(-1, 1, 1)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) * (gain / ops.sqrt(variance + 1e-5)) + bias


def read_image(path: Path) -> NDArray[np.float32]:
    """The middle of the picture, as the model was trained to see it."""
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    margin = (1 - CROPPED_SHARE) / 2
    picture = ImageOps.fit(picture, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=margin)
    pixels: NDArray[np.float64] = (np.asarray(picture) / 255 - MEAN) / STD
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify an image with ResNet-18.")
    parser.add_argument("image", type=Path)
    parser.add_argument("--device", help="as listed by `ggml devices`; the best by default")
    arguments = parser.parse_args()
    try:
        images = read_image(arguments.image)
        logits = gg.compile(ResNet18(arguments.device))(images)
    except (OSError, gg.GgmlError) as error:
        parser.exit(1, f"{error}\n")
    config = Path(hf_hub_download(CLASS_NAMES_FROM, "config.json"))
    names = json.loads(config.read_bytes())["id2label"]
    chances = ops.soft_max(logits).numpy()[0]
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
