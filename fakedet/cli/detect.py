"""The `detect` command: verdicts on unlabelled images, and optionally their explanations."""

import json
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fakedet.cli.options import add_config_options, create_executor, get_explicit_options
from fakedet.config import ExplainerConfig, ModelConfig, Role
from fakedet.utils.errors import FakedetError

if TYPE_CHECKING:
    from fakedet.serving.pipeline import DetectionPipeline

type DetectionRecords = list[dict[str, Any]]

_MACHINE_SETTINGS = {*ModelConfig.get_setting_names(Role.RUNTIME), "precision"}
_EXPLAINER_SETTINGS = ExplainerConfig.model_fields.keys() - {"explain"}


class OutputFormat(StrEnum):
    """The values of `--format`."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"


@add_config_options(ExplainerConfig, ModelConfig, include=_EXPLAINER_SETTINGS | _MACHINE_SETTINGS)
def detect_images(
    paths: Annotated[list[Path], typer.Argument(description="Image files and directories.")],
    run: Annotated[
        list[str] | None,
        typer.Option(
            description="A run id, a model URI or a directory. Repeat it for an ensemble. "
            "Default: fakedet's own detector, which is named default."
        ),
    ] = None,
    pixels_only: Annotated[
        bool, typer.Option("--pixels-only", description="Ignore provenance metadata.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(description="The address of a Ray cluster, or auto.")
    ] = None,
    output_format: Annotated[
        OutputFormat, typer.Option("--format", description="The output format.")
    ] = OutputFormat.TABLE,
    explain: Annotated[
        bool, typer.Option("--explain", description="Also write explanations.")
    ] = False,
    output_directory: Annotated[
        Path, typer.Option("--output", description="The output directory of --explain.")
    ] = Path("explanations"),
    **options: Any,
) -> None:
    """Classify images as real or generated, from their metadata or their pixels."""
    from fakedet.data.images import find_images

    explainer_config = ExplainerConfig.parse(get_explicit_options(options, _EXPLAINER_SETTINGS))
    files = find_images(paths)

    from fakedet.serving.default_versions import DEFAULT_DETECTOR
    from fakedet.serving.loading import open_detector
    from fakedet.tracking.detector_store import MlflowDetectorStore

    pipeline = open_detector(
        run or DEFAULT_DETECTOR,
        MlflowDetectorStore(),
        create_executor(ray),
        **get_explicit_options(options, _MACHINE_SETTINGS),
    )
    records = pipeline.detect_records(files, pixels_only)
    _print_records(pipeline, records, output_format)
    _print_summary(pipeline, records)
    if explain:
        _write_explanations(pipeline, files, records, explainer_config, output_directory)
    if unreadable_count := sum(record["verdict"] == "unreadable" for record in records):
        raise FakedetError(
            f"{unreadable_count} of the files could not be read; each has a note above."
        )


def _print_records(
    pipeline: DetectionPipeline, records: DetectionRecords, output_format: OutputFormat
) -> None:
    if output_format is OutputFormat.JSON:
        print(json.dumps({"measured_on": pipeline.measured_on, "images": records}, indent=1))
    elif output_format is OutputFormat.CSV:
        import pandas as pd

        from fakedet.utils.csv_export import write_csv

        write_csv(pd.DataFrame(records), sys.stdout)
    else:
        from fakedet.serving.pipeline import DETECTION_COLUMNS
        from fakedet.utils import console

        rows = [
            record | {"p_fake": "" if record["p_fake"] is None else f"{record['p_fake']:.3f}"}
            for record in records
        ]
        columns = [column for column in DETECTION_COLUMNS if any(row[column] for row in rows)]
        console.print_table(columns, ([row[column] for column in columns] for row in rows))


def _print_summary(pipeline: DetectionPipeline, records: DetectionRecords) -> None:
    from fakedet.utils import console

    decided_count = sum(record["verdict"] in ("real", "fake") for record in records)
    sentences = [f"{decided_count} of {len(records)} images got a verdict."]
    evidence_kinds = {record["evidence"] for record in records if record["verdict"] != "unreadable"}
    if "metadata" in evidence_kinds:
        sentences.append("Metadata can be forged; --pixels-only ignores it.")
    if "pixels" in evidence_kinds:
        sentences.append(pipeline.measured_on)
    console.print_status(" ".join(sentences))


def _write_explanations(
    pipeline: DetectionPipeline,
    files: Sequence[Path],
    records: DetectionRecords,
    config: ExplainerConfig,
    output_directory: Path,
) -> None:
    """Write a figure and a JSON record for each explainer and each image scored by its pixels."""
    from fakedet.utils import console

    scored_records = [
        (file, record)
        for file, record in zip(files, records, strict=True)
        if record["evidence"] == "pixels" and record["verdict"] in ("real", "fake", "unsure")
    ]
    if not scored_records:
        console.print_status("No image was judged by its pixels, so there is nothing to explain.")
        return

    from fakedet.data.images import to_lazy_image
    from fakedet.explainers.explanation import (
        build_explanation_plan,
        compute_explanations,
        get_uncached_keys,
    )
    from fakedet.tracking.schema import get_image_slug

    config = _apply_model_defaults(config, pipeline.card.settings.get("model"))
    predictor = pipeline.load_predictor()
    for file, record in scored_records:
        name = record["image"]
        plan = build_explanation_plan(
            to_lazy_image(file), predictor, config, normalise=pipeline.card.normalise
        )
        with predictor.budget.reserve(len(get_uncached_keys(plan))):
            (judgement,) = predictor.predict([plan.image])
            judgement = judgement.with_threshold(pipeline.decision_rule.threshold)
            explanations = compute_explanations(plan, judgement, progress_suffix="")
        image_directory = output_directory / get_image_slug(name)
        image_directory.mkdir(parents=True, exist_ok=True)
        caption = f"{console.escape_control_characters(name)[-80:]} · {record['verdict']}"
        for method, explanation in explanations.items():
            (image_directory / f"{method}.json").write_text(
                json.dumps(explanation.record.to_json())
            )
            explanation.figure(caption).savefig(image_directory / f"{method}.png")
    console.print_status(f"Explanations are in {output_directory.absolute()}")


def _apply_model_defaults(config: ExplainerConfig, model: str | None) -> ExplainerConfig:
    """Fill the settings that `config` leaves unset from the defaults of `model`, if any."""
    from fakedet.models.registry import parse_model_spec

    if not model:  # An ensemble has no single model.
        return config
    defaults = {
        name: value
        for name, value in parse_model_spec(model).defaults.items()
        if name in ExplainerConfig.model_fields
    }
    return ExplainerConfig.parse(defaults | config.model_dump(exclude_unset=True))
