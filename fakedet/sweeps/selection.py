"""Ranking each model's candidates, and saying how its winner was chosen."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from copy import replace
from dataclasses import dataclass
from statistics import fmean

from fakedet.evaluation.metrics import METRICS
from fakedet.serving.card import get_primary_metric
from fakedet.sweeps.execution import SweepRun
from fakedet.sweeps.grid import CANDIDATE_SETTINGS, SweepGrid

VALIDATION_NOTE = (
    "Each model's candidates were ranked on the validation split, and only its winner was tested."
)
OPTIMISM_NOTE = (
    "The best test score among a model's candidates is optimistic, because the same images choose "
    "it and measure it. To choose on other images, set select_on=valid."
)


@dataclass(frozen=True)
class Candidate:
    """One choice of settings for a model. Seeds are averaged, and never selected.

    Attributes:
        test_runs: Its run on the test set for each seed.
        ranking_runs: The runs by which it is ranked: `test_runs`, or those on the validation split.
    """

    test_runs: list[SweepRun]
    ranking_runs: list[SweepRun]

    @property
    def is_complete(self) -> bool:
        """Whether all of `ranking_runs` have their metrics."""
        return all(run.run_id for run in self.ranking_runs)

    @property
    def metric_name(self) -> str:
        """The name of the ranking metric, without its prefix."""
        run = self.ranking_runs[0]
        return get_primary_metric(run.metrics, run.metric_prefix).removeprefix(run.metric_prefix)

    def compute_mean(self, metric_name: str) -> float:
        """Return the mean over seeds of the metric `metric_name`, which is 0 where it is absent."""
        runs = self.ranking_runs
        return fmean(run.metrics.get(run.metric_prefix + metric_name, 0) for run in runs)


def group_runs(runs: Iterable[SweepRun], free_names: Collection[str]) -> list[list[SweepRun]]:
    """Return the groups of `runs` that differ only in the settings `free_names`."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.config.model_dump_json(exclude=set(free_names))].append(run)
    return list(groups.values())


def build_candidates(grid: SweepGrid, runs: Iterable[SweepRun]) -> list[list[Candidate]]:
    """Return the candidates in the test `runs` of `grid`, with a list for each model and test.

    With `select_on=valid`, a model's only candidate has no `ranking_runs`: it needs no selection.
    """

    def to_validation_run(run: SweepRun) -> SweepRun:
        config = replace(run.config, evaluate_on="valid", explain=0)
        return replace(run, config=config, name=f"{run.name} (validation)")

    groups = []
    for model_runs in group_runs(runs, {*CANDIDATE_SETTINGS, "seed"}):
        seed_groups = group_runs(model_runs, {"seed"})
        candidates = []
        for test_runs in seed_groups:
            ranking_runs = test_runs
            if grid.select_on == "valid":
                ranking_runs = [to_validation_run(run) for run in test_runs if len(seed_groups) > 1]
            candidates.append(Candidate(test_runs, ranking_runs))
        groups.append(candidates)
    return groups


def rank_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the complete `candidates`, the best first. ROC AUC breaks ties, then their order."""
    return sorted(
        (candidate for candidate in candidates if candidate.is_complete),
        key=lambda candidate: (
            -candidate.compute_mean(candidate.metric_name),
            -candidate.compute_mean("roc_auc"),
        ),
    )


def select_winner(candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the one of `candidates` to test, or None if their validation is not finished.

    A candidate whose settings are invalid is ignored. After any other failure a repeat of the sweep
    might choose another winner, and so would use the test set twice.
    """
    if len(candidates) == 1:
        return candidates[0]
    runs = [run for candidate in candidates for run in candidate.ranking_runs]
    if any(not run.run_id and (run.has_plan or run.status == "planned") for run in runs):
        return None
    return next(iter(rank_candidates(candidates)), None)


def describe_selection(ranking: Sequence[Candidate]) -> str:
    """Return how the first of `ranking`, from `rank_candidates`, was chosen."""
    winner, run = ranking[0], ranking[0].ranking_runs[0]
    title = METRICS[winner.metric_name].title.lower()
    if len(winner.ranking_runs) > 1:
        title = f"mean {title} over {len(winner.ranking_runs)} seeds"
    if winner.ranking_runs is winner.test_runs:
        return (
            f"It has the best {title} of {len(ranking)} candidates on the test set, "
            "so that score is optimistic."
        )
    scores = [f"{candidate.compute_mean(winner.metric_name):.3f}" for candidate in ranking[:2]]
    return (
        f"Selected from {len(ranking)} candidates by {title} on "
        f"{run.metrics['valid/images']:.0f} validation images ({', against '.join(scores)}). "
        "The test set had no part in the selection."
    )
