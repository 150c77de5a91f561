"""Time each prompting method with SmolVLM against transformers' `generate`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from PIL.Image import Image

from benchmarks.grid import load_baseline
from benchmarks.harness import measure_time, use_empty_workspace, use_stock_kernels
from benchmarks.inputs import select_test_samples
from fakedet.config import ModelConfig
from fakedet.data.schema import LazyImage
from fakedet.inference.predictor import CachedPredictor
from fakedet.models.registry import build_detector
from fakedet.serving.loading import open_detector
from fakedet.serving.specialist import Specialist
from fakedet.utils import console

IMAGE_COUNT = 2
IMAGE_SIZES = ((256, 256), (4000, 3000))
METHODS: dict[str, dict[str, Any]] = {
    "none": {},
    "repeats": {"repeats": 5},
    "prefill": {"prefill": "Let me check the textures"},
    "views": {"views": "full+crops:4"},
    "hint": {"hint": "default"},
}


def benchmark_methods(data: str) -> None:
    """Print the seconds per image of each of `METHODS` at each size, with the models loaded."""
    warm_up_sample, *samples = select_test_samples(data, IMAGE_COUNT + 1)
    model, processor = load_baseline()
    rows = []
    for name, settings in METHODS.items():
        config = ModelConfig(model="smolvlm", **settings)
        with use_empty_workspace():
            specialist = Specialist(open_detector(config.hint)) if config.hint else None
            predictor = CachedPredictor(build_detector(config), hint_source=specialist)
            predictor.predict([warm_up_sample.image])
            for size in IMAGE_SIZES:
                images = [sample.image.load().resize(size) for sample in samples]
                lazy_images = list(map(LazyImage.from_image, images))
                seconds, _ = measure_time(partial(predictor.predict, lazy_images))
                row = [name, "×".join(map(str, size)), f"{seconds / len(images):.1f}", "", ""]
                if not config.hint:  # transformers has no counterpart of the specialist.
                    baseline_seconds, _ = measure_time(
                        partial(_generate_replies, model, processor, predictor.detector, images)
                    )
                    ratio = baseline_seconds / seconds
                    row[-2:] = f"{baseline_seconds / len(images):.1f}", f"{ratio:.1f}×"
                rows.append(row)
    console.print_table(["Method", "Image size", "fakedet", "Baseline", "Ratio"], rows)


@torch.inference_mode()
@use_stock_kernels()
def _generate_replies(model: Any, processor: Any, detector: Any, images: Sequence[Image]) -> None:
    """Call `generate` once for each of `images`, with the views and settings of `detector`."""
    config = detector.settings
    for image in images:
        views = detector.build_views(image)
        question = {"type": "text", "text": detector.render_question()}
        turns = [{"role": "user", "content": [*({"type": "image"} for _ in views), question]}]
        text = processor.apply_chat_template(turns, add_generation_prompt=True)
        text += f" {config.prefill}" if config.prefill else ""
        model.generate(
            **processor(text=text, images=views, return_tensors="pt"),
            do_sample=config.repeats > 1,
            num_return_sequences=config.repeats,
            max_new_tokens=detector.max_new_tokens,
        )
