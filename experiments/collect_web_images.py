"""Build `web`, the second training set of the default detector, from seven public repositories.

python experiments/collect_web_images.py --repositories clones --exclude wild --output web

`clones` has a checkout of each repository in `SOURCES`, at its commit and under its own name.
"""

import argparse
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

from fakedet.data.deduplication import DuplicateIndex
from fakedet.data.images import UnreadableImageError, find_images, read_image
from fakedet.data.inspection import InspectionResult, inspect_files
from fakedet.data.readers.storage import DiskFile
from fakedet.data.transforms import get_centre_crop_box
from fakedet.utils import console

SIDES = (384, 448, 512)
JPEG_QUALITIES = (80, 85, 90)
FILTER_MODEL = "google/siglip-base-patch16-224"
FILTER_INPUT_SIDE = 160
"""Half the tokens of the model's own size, which is enough to recognise a style."""
MIN_CHROMA_DEVIATION = 1.0
"""In 8-bit levels. Grey and sepia images have at most 0.75."""
PHOTOGRAPHIC_CAPTIONS = (
    "a photo",
    "a candid photograph",
    "a realistic photograph",
    "a photo taken with a camera",
    "a snapshot from a phone",
    "a professional photograph",
)
OTHER_CAPTIONS = (
    "an illustration",
    "a painting",
    "a cartoon",
    "an anime drawing",
    "a 3d render",
    "digital fantasy art",
    "a poster with text",
    "an advertisement with text",
    "an infographic",
    "a screenshot of an app",
    "a collage of several pictures",
    "a logo",
    "a graphic design",
    "a page of text",
)
IMAGENHUB_GENERATORS = {
    "AuraFlow": ("AuraFlow", "AuraFlow"),
    "CogView3Plus": ("CogView3-Plus", "CogView"),
    "DALLE3": ("DALL-E 3", "DALL-E"),
    "FLUX1dev": ("FLUX.1 dev", "FLUX"),
    "FLUX1schnell": ("FLUX.1 schnell", "FLUX"),
    "HunyuanDiT": ("Hunyuan-DiT", "Hunyuan"),
    "Kolors": ("Kolors", "Kolors"),
    "Midjourney": ("Midjourney (2023)", "Midjourney"),
    "PlayGroundV2_5": ("Playground 2.5", "Stable Diffusion"),
    "SD3": ("Stable Diffusion 3", "Stable Diffusion"),
    "SDXL": ("SDXL", "Stable Diffusion"),
    "StableCascade": ("Stable Cascade", "Stable Cascade"),
}
"""The generator and family of each directory of ImagenHub that has a recent generator."""
GALLERY_GENERATORS = {
    None: ("GPT-4o", "GPT Image"),
    "Nano banana pro": ("Gemini 3 Pro Image", "Gemini 3 Pro Image"),
}
"""The generator and family for each `model` in the index of gpt4o-image-prompts."""


@dataclass(frozen=True)
class Candidate:
    """An original file. A photograph has no generator and no family."""

    path: Path
    generator: str | None = None
    family: str | None = None


@dataclass(frozen=True)
class Source:
    """The images of one class in one repository.

    Attributes:
        name: The manifest's `source`, which the two classes of a repository share.
        repository: The owner and name on GitHub, and the commit, as `owner/name@commit`.
        licence: The repository's licence for the images.
        max_count: The number of images to sample, so that no source dominates the fit.
        list_candidates: Lists the files in a checkout.
        is_accepted: Whether to keep an image. The default keeps all.
    """

    name: str
    repository: str
    licence: str
    max_count: int
    list_candidates: Callable[[Path], Iterable[Candidate]]
    is_accepted: Callable[[Image.Image], bool] = lambda image: True


def match_files(pattern: str, *generator_and_family: str) -> Callable[[Path], list[Candidate]]:
    """Return a `Source.list_candidates` for the files that match the glob `pattern`."""
    return lambda checkout: [
        Candidate(path, *generator_and_family) for path in checkout.glob(pattern)
    ]


def list_imagenhub_images(checkout: Path) -> Iterator[Candidate]:
    """Yield the text-to-image samples of `IMAGENHUB_GENERATORS` in `checkout`."""
    for directory, names in IMAGENHUB_GENERATORS.items():
        yield from match_files(f"Museum/ImagenHub_Text-Guided_IG/{directory}/*", *names)(checkout)


def list_gallery_images(checkout: Path) -> Iterator[Candidate]:
    """Yield the entries of one image in `checkout`. The others may include an input photograph."""
    for entry in json.loads((checkout / "data/prompts.json").read_bytes())["items"]:
        names = GALLERY_GENERATORS.get(entry.get("model"))
        if names and len(entry["images"]) == 1 and (checkout / entry["images"][0]).exists():
            yield Candidate(checkout / entry["images"][0], *names)


def list_prompt_collection_images(checkout: Path) -> Iterator[Candidate]:
    """Yield the GPT Image 2 outputs in `checkout`, except the posters and user interfaces."""
    for path in checkout.glob("images/*/output*.jpg"):
        if not path.parent.name.startswith(("poster_", "ui_")):
            yield Candidate(path, "GPT Image 2", "GPT Image")


@cache
def load_filter_model() -> tuple[Any, Any, torch.Tensor]:
    """Return `FILTER_MODEL`, its image processor, and the unit embeddings of the captions."""
    model = AutoModel.from_pretrained(FILTER_MODEL)
    processor = AutoProcessor.from_pretrained(FILTER_MODEL)
    captions = [*PHOTOGRAPHIC_CAPTIONS, *OTHER_CAPTIONS]
    tokens = processor(text=captions, padding="max_length", return_tensors="pt")
    embeddings = model.get_text_features(**tokens).pooler_output
    return model, processor.image_processor, torch.nn.functional.normalize(embeddings)


def is_photographic(image: Image.Image) -> bool:
    """Return whether `image` fits the photographic captions better than the three best others."""
    model, image_processor, caption_embeddings = load_filter_model()
    size = {"height": FILTER_INPUT_SIDE, "width": FILTER_INPUT_SIDE}
    pixels = image_processor(image, size=size, return_tensors="pt")
    (embedding,) = model.get_image_features(**pixels, interpolate_pos_encoding=True).pooler_output
    similarities = caption_embeddings @ embedding
    photographic, others = similarities.tensor_split([len(PHOTOGRAPHIC_CAPTIONS)])
    return bool(photographic.mean() > others.topk(3).values.mean())


def is_multicoloured(image: Image.Image) -> bool:
    """Return whether the chroma of `image` is more than a quadratic function of its luma."""
    pixels = np.asarray(image.convert("YCbCr").resize((64, 64)), float).reshape(-1, 3)
    luma_powers, chroma = np.vander(pixels[:, 0] / 255, 3), pixels[:, 1:]
    residuals = chroma - luma_powers @ np.linalg.lstsq(luma_powers, chroma)[0]
    return bool(residuals.std() >= MIN_CHROMA_DEVIATION)


SOURCES = (
    Source(
        "imagenhub",
        "ChromAIca/ChromAIca.github.io@d5f55377",
        "not stated",
        300,
        list_imagenhub_images,
        is_photographic,
    ),
    Source(
        "evolink",
        "EvoLinkAI/awesome-gpt-image-2-API-and-Prompts@e2a269a",
        "CC0-1.0",
        300,
        list_prompt_collection_images,
        is_photographic,
    ),
    Source(
        "gallery",
        "songguoxs/gpt4o-image-prompts@c282b67",
        "not stated",
        300,
        list_gallery_images,
        is_photographic,
    ),
    Source(
        "realorai",
        "ohmydevops/realorai@e207277",
        "not stated",
        200,
        match_files("public/ai images/*.jpg", "GPT Image", "GPT Image"),
    ),
    Source(
        "realorai",
        "ohmydevops/realorai@e207277",
        "LicenseRef-Unsplash",
        400,
        match_files("public/photos/*.jpg"),
    ),
    Source(
        "office",
        "idagcc/ai-or-real@a5d5913",
        "not stated",
        50,
        match_files("public/images/office-*-ai.jpg", "unknown (office)", "unknown (office)"),
    ),
    Source(
        "office",
        "idagcc/ai-or-real@a5d5913",
        "not stated",
        50,
        match_files("public/images/office-*-real.jpg"),
    ),
    Source(
        "pixabay",
        "yavuzceliker/sample-images@18f67ef",
        "LicenseRef-Pixabay",
        550,
        match_files("docs/*.jpg"),
        is_multicoloured,  # The repository converted over half of them to grey or sepia.
    ),
    Source(
        "clothing",
        "alexeygrigorev/clothing-dataset-small@1196151",
        "CC0-1.0",
        100,
        match_files("train/*/*.jpg"),
    ),
)


def reencode_image(path: Path, rng: np.random.Generator) -> bytes:
    """Return the centre square of the image at `path`, at a random size and JPEG quality."""
    image = read_image(path)
    side = min(int(rng.choice(SIDES)), *image.size)
    square = image.resize((side, side), Image.Resampling.LANCZOS, get_centre_crop_box(image.size))
    buffer = BytesIO()
    square.save(buffer, "JPEG", quality=int(rng.choice(JPEG_QUALITIES)))
    return buffer.getvalue()


def write_source_images(
    source: Source, repositories_directory: Path, output_directory: Path
) -> Iterator[dict[str, str | None]]:
    """Write the accepted images of `source` in a random order, and yield their rows."""
    checkout = repositories_directory / Path(source.repository.partition("@")[0]).name
    candidates = sorted(source.list_candidates(checkout), key=lambda candidate: candidate.path)
    if not candidates:
        raise SystemExit(f"{checkout} has no images. Check out {source.repository} there.")
    rng = np.random.default_rng(0)
    for index in rng.permutation(len(candidates)):
        candidate = candidates[index]
        try:
            content = reencode_image(candidate.path, rng)
        except UnreadableImageError as error:
            console.print_warning(str(error))
            continue
        if not source.is_accepted(read_image(content)):
            continue
        label = "fake" if candidate.generator else "real"
        path = f"{label}/{source.name}/{hashlib.sha256(content).hexdigest()[:12]}.jpg"
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / path).write_bytes(content)
        yield {
            "path": path,
            "label": label,
            "generator": candidate.generator,
            "family": candidate.family,
            "source": source.name,
            "licence": source.licence,
            "origin": f"{source.repository}:{candidate.path.relative_to(checkout).as_posix()}",
        }


def mark_duplicates(paths: list[Path], excluded_paths: list[Path]) -> np.ndarray:
    """Return whether each of `paths` is a copy of an earlier one, or of one of `excluded_paths`."""
    index = DuplicateIndex()
    image_ids = []
    all_paths = [*excluded_paths, *paths]
    inspections = inspect_files([DiskFile(path.parent, path.name) for path in all_paths])
    for path, inspection in zip(all_paths, inspections, strict=True):
        if not isinstance(inspection, InspectionResult):
            raise SystemExit(f"{path} is not a readable image.")
        image_ids.append(index.add_image(inspection))
    is_duplicate = pd.Series(index.find_duplicate_groups(image_ids)).duplicated().to_numpy()
    return is_duplicate[len(excluded_paths) :]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repositories", type=Path, required=True)
    parser.add_argument(
        "--exclude", type=Path, nargs="*", default=[], help="images whose copies are left out"
    )
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()

    rows = []
    for source in SOURCES:
        console.print_status(f"Sampling {source.name}")
        source_rows = write_source_images(source, options.repositories, options.output)
        rows += islice(source_rows, source.max_count)
    manifest = pd.DataFrame(rows).drop_duplicates("path")
    paths = [options.output / path for path in manifest["path"]]
    is_duplicate = mark_duplicates(paths, find_images(options.exclude))
    for path in manifest["path"][is_duplicate]:
        (options.output / path).unlink()
    manifest = manifest[~is_duplicate]
    manifest.to_csv(options.output / "manifest.csv", index=False)
    counts = pd.crosstab(manifest["source"], manifest["label"])
    console.print_result(f"{counts}\n{is_duplicate.sum()} duplicates were left out.")


if __name__ == "__main__":
    main()
