"""Time `fakedet sweep` over SmolVLM at 0–4 shots against a plain transformers loop."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.harness import (
    list_logged_runs,
    measure_command,
    measure_time,
    print_speedup,
    use_empty_workspace,
)
from benchmarks.inputs import read_dataset, write_subset_manifest
from fakedet.data.examples import select_examples
from fakedet.data.schema import Sample
from fakedet.models.registry import parse_model_spec
from fakedet.prompts import load_prompt, parse_reply
from fakedet.tracking import schema
from fakedet.tracking.artifacts import ArtifactReader

IMAGE_COUNT = 40
IMAGE_SIDE = 512
PROMPT = load_prompt("choice")


def benchmark_sweep(data: str, baseline_step: int = 1) -> None:
    """Print the time of the sweep and of the baseline, and how many of their outputs are equal.

    Args:
        data: The dataset from which the images are taken.
        baseline_step: The baseline runs on every n-th image. It shares no work between images,
            so its time is scaled up linearly.
    """
    with use_empty_workspace() as directory:
        manifest = str(write_subset_manifest(data, IMAGE_COUNT, directory))
        usage = measure_command(
            "sweep", "--model=smolvlm", "--shots=0,1,2,3,4", "--explain=0", "--data", manifest
        )
        readers = [
            ArtifactReader(run.info.run_id, run.info.artifact_uri) for run in list_logged_runs()
        ]
        predictions = pd.concat(
            reader.read_table(schema.PREDICTIONS)[::baseline_step] for reader in readers
        )

        dataset = read_dataset(manifest)
        samples = dataset.test[::baseline_step]
        load_seconds, (model, processor) = measure_time(load_baseline)

        def run_baseline() -> list[str]:
            responses = []
            for shots in range(5):
                examples = select_examples(dataset, shots, 0)
                responses += _generate_responses(model, processor, examples, samples)
            return responses

        loop_seconds, baseline_responses = measure_time(run_baseline)

    baseline_predictions = [parse_reply(response, PROMPT) for response in baseline_responses]
    equal_prediction_count = (predictions["prediction"] == baseline_predictions).sum()
    equal_response_count = (predictions["response"] == baseline_responses).sum()
    print_speedup(
        f"smolvlm, 0–4 shots, {IMAGE_COUNT} images",
        load_seconds + loop_seconds * IMAGE_COUNT / len(samples),
        usage.seconds,
        f"of {len(baseline_responses)} outputs, {equal_prediction_count} have the same prediction "
        f"and {equal_response_count} the same response",
        f"predictions: {pd.Series(baseline_predictions).value_counts().to_dict()}",
    )


def load_baseline() -> tuple[Any, Any]:
    """Return SmolVLM's model and processor, loaded by transformers alone."""
    reference = parse_model_spec("smolvlm").reference
    model = AutoModelForImageTextToText.from_pretrained(reference, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(
        reference, do_image_splitting=False, size={"longest_edge": IMAGE_SIDE}
    )
    return model, processor


@torch.inference_mode()
def _generate_responses(
    model: Any, processor: Any, examples: Sequence[Sample], samples: Sequence[Sample]
) -> list[str]:
    """Call `generate` once for each of `samples`, with `examples` as earlier turns."""
    question = [{"type": "image"}, {"type": "text", "text": PROMPT.question}]
    user_turn = {"role": "user", "content": question}
    turns = [user_turn]
    for example in examples:
        answer = [{"type": "text", "text": PROMPT.format_answer(example.label)}]
        turns += [{"role": "assistant", "content": answer}, user_turn]
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    example_images = [_load_image(example) for example in examples]

    responses = []
    for sample in samples:
        images = [*example_images, _load_image(sample)]
        inputs = processor(text=text, images=images, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=48)[0]
        new_tokens = tokens[inputs["input_ids"].shape[1] :]
        responses.append(processor.decode(new_tokens, skip_special_tokens=True).strip())
    return responses


def _load_image(sample: Sample) -> Image.Image:
    return sample.image.load().resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.LANCZOS)
