"""The subcommands. Each imports its heavy dependencies only once its settings are valid."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fakedet.cli.dashboard import serve_dashboard
from fakedet.cli.detect import detect_images
from fakedet.cli.inspection import audit_data, list_models, show_cache
from fakedet.cli.options import (
    GroupedHelpCommand,
    add_config_options,
    create_executor,
    get_explicit_options,
)
from fakedet.config import (
    EXPLAIN_COMMAND_SETTINGS,
    EXPLAINER_TITLES,
    RunConfig,
    SweepConfig,
    TuneConfig,
)
from fakedet.utils.errors import FakedetError

if TYPE_CHECKING:
    from fakedet.evaluation.plan import EvaluationPlan
    from fakedet.evaluation.result import Result

app = typer.Typer(
    description="Measure and explain how well a model tells generated images from photographs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_RUN_COMMAND_SETTINGS = {*RunConfig.model_fields, "ray", "dry_run"}

SettingsFile = Annotated[
    Path | None,
    typer.Option(
        "--settings", description="A YAML file of settings, such as a study's recommended.yaml."
    ),
]


@app.command("run", cls=GroupedHelpCommand)
@add_config_options(RunConfig, SweepConfig, include=_RUN_COMMAND_SETTINGS)
def evaluate_model(settings_file: SettingsFile = None, **options: Any) -> None:
    """Evaluate and explain one model with one number of shots."""
    from fakedet.evaluation.configuration import resolve_config
    from fakedet.evaluation.plan import build_evaluation_plan
    from fakedet.tracking.detector_store import MlflowDetectorStore

    launch_config = SweepConfig.parse(get_explicit_options(options, SweepConfig.model_fields))
    explicit_options = get_explicit_options(options, RunConfig.model_fields)
    config = resolve_config(_read_settings(settings_file) | explicit_options, explicit_options)
    plan = build_evaluation_plan(config, detector_store=MlflowDetectorStore())
    if launch_config.dry_run:
        _print_dry_run(plan)
        return

    from fakedet.evaluation.runner import run_evaluation
    from fakedet.tracking.logger import MlflowLogger
    from fakedet.utils import console

    logger = MlflowLogger()
    result = run_evaluation(plan, [logger], create_executor(launch_config.ray))
    _print_result(result)
    console.print_result(
        f"Run {logger.run_id}\nOpen it with: {logger.writer.get_open_instructions()}"
    )


@app.command("explain", cls=GroupedHelpCommand)
@add_config_options(RunConfig, include=EXPLAIN_COMMAND_SETTINGS)
def explain_run(
    run_id: Annotated[str, typer.Argument(metavar="RUN", description="The id of a finished run.")],
    images: Annotated[
        list[str] | None,
        typer.Argument(
            description="Its test images, by name or as files. Default: set by --explain."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Explain more images of an earlier run, whose settings are the defaults."""
    # These do not depend on the run's settings, so they are validated before MLflow is imported.
    RunConfig.parse(
        get_explicit_options(options, ["explain", "explain_which", "explainers", "fill"])
    )

    from fakedet.tracking.reproduction import restore_run
    from fakedet.utils import console

    restored_run = restore_run(run_id, get_explicit_options(options))
    samples = restored_run.select_samples(images or [])
    if not samples:
        raise FakedetError("There is nothing to explain. Name some of the run's test images.")
    writer, metrics = restored_run.explain(samples)
    _print_explanation_quality([sample.name for sample in samples], metrics)
    console.print_result(
        f"Run {writer.id}, nested in {run_id}\nOpen it with: {writer.get_open_instructions()}"
    )


@app.command("sweep", cls=GroupedHelpCommand)
@add_config_options(RunConfig, SweepConfig)
def sweep_settings(
    file: Annotated[Path | None, typer.Argument(description="A YAML sweep file.")] = None,
    settings_file: SettingsFile = None,
    **options: Any,
) -> None:
    """Run a grid, from a YAML file or comma lists: --model siglip,smolvlm --shots 0,1,2."""
    from fakedet.sweeps.grid import GRID_OPTIONS, load_grid

    sweep_config = SweepConfig.parse(get_explicit_options(options, SweepConfig.model_fields))
    overrides = get_explicit_options(options, [*RunConfig.model_fields, *GRID_OPTIONS])
    grid = load_grid(file or sweep_config.config, overrides, settings_file)

    from fakedet.sweeps.runner import preview_sweep, run_sweep

    runs = preview_sweep(grid) if sweep_config.dry_run else run_sweep(grid, sweep_config.ray)
    if failed_count := sum(run.status == "failed" for run in runs):
        raise FakedetError(
            f"{failed_count} of {len(runs)} runs failed. Fix the errors above and repeat the "
            "command: finished runs are skipped."
        )


@app.command("tune", cls=GroupedHelpCommand)
@add_config_options(TuneConfig, RunConfig)
def tune_explainers(settings_file: SettingsFile = None, **options: Any) -> None:
    """Search the explainers' settings for quality against cost."""
    from fakedet.api import run_logged_study

    explicit_options = get_explicit_options(options)
    run_logged_study(_read_settings(settings_file) | explicit_options, explicit_options.keys())


@app.command("dashboard")
def open_dashboard(
    port: Annotated[
        int, typer.Option(ge=1, le=65535, description="The local port to serve on.")
    ] = 8501,
) -> None:
    """Compare the runs of the tracking store in a browser."""
    serve_dashboard(port)


@app.command("report")
def create_report(
    output: Annotated[Path, typer.Option(description="The output directory.")] = Path("report"),
    sweep: Annotated[
        str | None, typer.Option(description="Only the runs of this sweep, by id.")
    ] = None,
    models: Annotated[
        str | None,
        typer.Option(description="Only these models, in this order, separated by commas."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            description="The metrics to show, separated by commas. The first one ranks the models."
        ),
    ] = None,
    names: Annotated[
        str | None,
        typer.Option(description="Labels to print, such as siglip=SigLIP,probe=Linear probe."),
    ] = None,
    paper_curves: Annotated[
        bool,
        typer.Option(
            "--paper-curves",
            description="Add the paper's published curves, which come from other data.",
        ),
    ] = False,
) -> None:
    """Write tables, figures and a methods section from logged runs: HTML, CSV, LaTeX and PDF."""
    from fakedet.reporting.options import parse_report_options
    from fakedet.reporting.report import write_report
    from fakedet.utils import console

    options = parse_report_options(models, metrics, names, paper_curves)
    console.print_result(f"Wrote {write_report(output, sweep, options).absolute()}")


app.command("detect", cls=GroupedHelpCommand)(detect_images)
app.command("audit", cls=GroupedHelpCommand)(audit_data)
app.command("models")(list_models)
app.command("cache")(show_cache)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from fakedet.utils.version import __version__

        print(f"fakedet {__version__}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            description="Show the version and exit.",
        ),
    ] = False,
) -> None:
    """Declare the option `version`, which precedes the subcommand."""


def _read_settings(settings_file: Path | None) -> dict[str, Any]:
    if settings_file is None:
        return {}
    from fakedet.sweeps.grid import read_settings_file

    return read_settings_file(settings_file, "settings file")


def _print_dry_run(plan: EvaluationPlan) -> None:
    from fakedet.evaluation.call_planning import estimate_cost
    from fakedet.utils import console

    for note in (*plan.dataset.notes, *plan.dataset.warnings):
        console.print_status(note)
    console.print_result(
        f"{plan.name} on {plan.dataset.name}: {len(plan.dataset.test):,} images to score and "
        f"{min(plan.config.explain, len(plan.dataset.test))} to explain."
    )
    console.print_result(estimate_cost(plan).describe(plan.config.max_calls))


def _print_result(result: Result) -> None:
    from fakedet.utils import console

    responses = result.select_responses()
    if len(responses):
        header = ["Image", "Label", "Prediction", "Response (errors first)"]
        console.print_table(header, responses.itertuples(index=False))
    if result.explanations:
        _print_explanation_quality(list(result.explanations), result.metrics)
    summary = result.build_summary_table()
    console.print_table(list(summary), summary.itertuples(index=False))
    console.print_result(result.format_conclusion())
    for warning in result.warnings:
        console.print_warning(warning)


def _print_explanation_quality(image_names: Sequence[str], metrics: Mapping[str, float]) -> None:
    """Print a table of `metrics` with one row for each explainer and baseline that has any."""
    from fakedet.explainers.record import BASELINE_TITLES, MASK_MEASURES, MEASURE_TITLES
    from fakedet.utils import console

    measures = ["faithfulness"]
    if "random/pixel_auc" in metrics:  # Some explained image has a mask.
        measures += MASK_MEASURES
    rows = []
    for method, title in (EXPLAINER_TITLES | BASELINE_TITLES).items():
        values = [metrics.get(f"{method}/{measure}") for measure in measures]
        if any(value is not None for value in values):
            rows.append([title, *("" if value is None else f"{value:z.3f}" for value in values)])
    console.print_result(f"Explained: {', '.join(image_names)}")
    console.print_table(["Explainer", *(MEASURE_TITLES[measure] for measure in measures)], rows)
    console.print_result("The explanations are among the run's artifacts, under explanations/.")
