"""Rebuild the detector that `fakedet detect` uses by default, and print its held-out results.

python experiments/default_detector.py --data wild web

Each directory's manifest.csv needs the columns path, label, family, source, licence and origin
(repository@commit:path). `collect_web_images.py` builds `web`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file
from scipy.special import expit
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fakedet.data.images import open_lazy_image
from fakedet.data.schema import Example
from fakedet.data.transforms import degrade_image
from fakedet.evaluation.comparison import run_paired_test
from fakedet.models.base import Setup
from fakedet.models.probe.general import RIDGE_PENALTY, GeneralDetector
from fakedet.models.probe.head import (
    compress_columns,
    compute_centre_and_scale,
    fit_platt_scaling,
    fit_ridge,
)
from fakedet.models.registry import parse_model_spec
from fakedet.serving.abstention import fit_abstention_thresholds
from fakedet.serving.card import (
    STATE_FILE,
    THUMBNAIL_SIDE,
    AbstentionThresholds,
    EvaluationSummary,
    ModelCard,
    TrainingSource,
)
from fakedet.serving.default_versions import DEFAULT_DIRECTORIES, LATEST_VERSION
from fakedet.utils import console

ERROR_RATE = 0.05
THUMBNAIL_SIDE_RANGE = 24, THUMBNAIL_SIDE
THUMBNAIL_STEP = 12
"""Every n-th training image also gets a thumbnail."""
BOOTSTRAP_RESAMPLE_COUNT = 2000
LEARNING_CURVE_FRACTIONS = (0, 0.125, 0.25, 0.5, 1)
EVALUATION_ONLY_QUERY = "licence == 'non-commercial' or source == 'poidh'"
"""Their publishers' terms exclude these rows from fitting the head and the thresholds."""


def read_manifest(directory: Path) -> pd.DataFrame:
    """Read the manifest in `directory`, adding `dataset`, `is_fake`, `is_training` and `image`."""
    manifest = pd.read_csv(directory / "manifest.csv")
    return manifest.assign(
        dataset=directory.resolve().name,
        is_fake=manifest["label"] == "fake",
        is_training=~manifest.eval(EVALUATION_ONLY_QUERY),
        image=[open_lazy_image(directory / path) for path in manifest["path"]],
    )


def add_thumbnails(rows: pd.DataFrame) -> pd.DataFrame:
    """Append downscaled copies of some training `rows` of both classes, and `is_thumbnail`.

    Without this augmentation, every thumbnail is classified as fake.
    """
    thumbnail_rows = rows[rows["is_training"]][::THUMBNAIL_STEP]
    rng = np.random.default_rng(0)
    min_log_side, max_log_side = np.log(THUMBNAIL_SIDE_RANGE)
    thumbnails = []
    for image in thumbnail_rows["image"]:
        side = np.exp(rng.uniform(min_log_side, max_log_side))
        scale = min(1, side / min(image.load().size))
        quality = rng.integers(60, 96)
        thumbnails.append(degrade_image(image, f"scale:{scale:.3f}+jpeg:{quality}"))
    thumbnail_rows = thumbnail_rows.assign(image=thumbnails, is_thumbnail=True)
    return pd.concat([rows.assign(is_thumbnail=False), thumbnail_rows], ignore_index=True)


def compute_held_out_scores(
    features: np.ndarray, rows: pd.DataFrame, subsets: Sequence[pd.Series]
) -> np.ndarray:
    """Score each source in `rows` with ridge classifiers on `features`, one for each of `subsets`.

    A classifier is fitted on the training rows in its subset, without that source and without any
    of its generator families. The result has the shape (subsets, rows).
    """
    centre, scale = compute_centre_and_scale(features[rows["is_training"]])
    compressed, _ = compress_columns(((features - centre) / scale).astype(np.float32))
    classifier = RidgeClassifier(RIDGE_PENALTY * features.shape[1], class_weight="balanced")
    scores = np.empty((len(subsets), len(rows)))
    for source, held_out in rows.groupby("source"):
        is_related = (rows["source"] == source) | rows["family"].isin(held_out["family"].dropna())
        for subset_scores, is_in_subset in zip(scores, subsets, strict=True):
            is_training = rows["is_training"] & is_in_subset & ~is_related
            classifier.fit(compressed[is_training], rows["is_fake"][is_training])
            subset_scores[held_out.index] = classifier.decision_function(compressed[held_out.index])
    return scores


def select_nested_subsets(rows: pd.DataFrame) -> list[pd.Series]:
    """Return masks of all `rows` of the first data set and a growing fraction of the others."""
    is_first_dataset = rows["dataset"] == rows["dataset"].iloc[0]
    ranks = np.random.default_rng(0).random(len(rows))
    return [is_first_dataset | (ranks < fraction) for fraction in LEARNING_CURVE_FRACTIONS]


def summarise_scores(rows: pd.DataFrame) -> dict[str, float]:
    """Return the ROC AUC of the `score` of `rows`, and rates where `ERROR_RATE` is exactly met."""
    photographs = rows[~rows["is_fake"]]
    threshold = photographs["score"].quantile(1 - ERROR_RATE, interpolation="higher")
    source_rates = (photographs["score"] > threshold).groupby(photographs["source"]).mean()
    return {
        "ROC AUC": roc_auc_score(rows["is_fake"], rows["score"]),
        "recall": (rows["score"][rows["is_fake"]] > threshold).mean(),
        "worst source's FPR": source_rates.max(),
    }


def build_learning_curve(
    rows: pd.DataFrame, subsets: Sequence[pd.Series], scores: np.ndarray
) -> pd.DataFrame:
    """Summarise the held-out `scores` of each of `subsets`, on all `rows` and on parts of them."""
    is_original = ~rows["is_thumbnail"]
    has_both_classes = rows.groupby("source")["is_fake"].transform("nunique") == 2
    parts = {"all": is_original, "two-class sources": is_original & has_both_classes}
    parts |= {name: is_original & (rows["dataset"] == name) for name in rows["dataset"].unique()}
    return pd.DataFrame(
        {
            "tested on": name,
            "training images": (is_in_subset & is_original & rows["is_training"]).sum(),
            **summarise_scores(rows.assign(score=subset_scores)[is_in_part]),
        }
        for name, is_in_part in parts.items()
        for is_in_subset, subset_scores in zip(subsets, scores, strict=True)
    )


def describe_auc_gain(rows: pd.DataFrame, scores: np.ndarray) -> str:
    """Compare the ROC AUC of the last and the first of `scores`, by a bootstrap over sources."""
    first_table, *_, last_table = (
        pd.DataFrame(
            {
                "image": rows["origin"],
                "label": rows["label"],
                "source": rows["source"],
                "prediction": np.where(subset_scores > 0, "fake", "real"),
                "p_fake": expit(subset_scores),
            }
        )[~rows["is_thumbnail"]]
        for subset_scores in scores
    )
    test = run_paired_test(last_table, first_table, "source", "roc_auc")
    low, high = test.interval
    return f"The further data adds {test.difference:.3f} ROC AUC (95% CI {low:.3f} to {high:.3f})."


def fit_thresholds(rows: pd.DataFrame) -> AbstentionThresholds:
    """Fit the abstention thresholds on the training rows among `rows`."""
    training_rows = rows[rows["is_training"]]
    return fit_abstention_thresholds(
        training_rows["p_fake"].to_numpy(),
        training_rows["is_fake"].to_numpy(),
        training_rows["source"].to_numpy(),
        ERROR_RATE,
    )


def compute_held_out_verdicts(rows: pd.DataFrame) -> pd.Series:
    """Return the verdict of each of `rows`, with thresholds fitted on the other sources."""
    verdicts = pd.Series("unsure", rows.index)
    for source, held_out in rows.groupby("source"):
        thresholds = fit_thresholds(rows[rows["source"] != source])
        verdicts[held_out.index[held_out["p_fake"] > thresholds.fake_above]] = "fake"
        verdicts[held_out.index[held_out["p_fake"] < thresholds.real_below]] = "real"
    return verdicts


def compute_accuracy_interval(rows: pd.DataFrame) -> tuple[float, float]:
    """Return a 95% CI of the balanced accuracy of `rows`, by a bootstrap over sources."""
    is_correct = (rows["p_fake"] > 0.5) == rows["is_fake"]
    counts = is_correct.groupby([rows["is_fake"], rows["source"]]).agg(["sum", "size"])
    rng = np.random.default_rng(0)
    recalls = []
    for _, class_counts in counts.groupby(level="is_fake"):
        shape = BOOTSTRAP_RESAMPLE_COUNT, len(class_counts)
        correct_counts, image_counts = rng.choice(class_counts.to_numpy(), shape).sum(axis=1).T
        recalls.append(correct_counts / image_counts)
    low, high = np.quantile(np.mean(recalls, axis=0), [0.025, 0.975])
    return low, high


def build_evaluation_summary(rows: pd.DataFrame) -> EvaluationSummary:
    """Summarise the held-out scores and verdicts in `rows`."""
    dataset_name = " and ".join(rows["dataset"].unique())
    low, high = compute_accuracy_interval(rows)
    is_fake, p_fake = rows["is_fake"], rows["p_fake"]
    rates = pd.crosstab(rows["label"], rows["verdict"], normalize="index")
    rates = rates.reindex(columns=["real", "unsure", "fake"], fill_value=0)
    fake_rates, real_rates = rates["fake"], rates["real"]  # Each is indexed by the true label.
    return EvaluationSummary(
        run_id=LATEST_VERSION,
        name="The default detector",
        data=f"{dataset_name}, each with its source and its generator's family held out",
        degrade="none",
        metrics={
            "test/images": len(rows),
            "test/balanced_accuracy": balanced_accuracy_score(is_fake, p_fake > 0.5),
            "test/balanced_accuracy_low": low,
            "test/balanced_accuracy_high": high,
            "test/roc_auc": roc_auc_score(is_fake, p_fake),
        },
        warnings=[
            f"It said fake for {fake_rates['fake']:.0%} of the generated images and "
            f"{fake_rates['real']:.1%} of the photographs, and real for "
            f"{real_rates['real']:.0%} of the photographs and {real_rates['fake']:.1%} of "
            "the generated images."
        ],
    )


def list_training_sources(rows: pd.DataFrame) -> list[TrainingSource]:
    """Return the repositories that `rows` come from, with their licences and image counts."""
    origins = rows["origin"].str.extract("(?P<repository>[^@]+)@(?P<commit>[^:]+)")
    table = origins.assign(name=rows["source"], licence=rows["licence"].fillna("not stated"))
    counts = table.value_counts(["name", "repository", "commit", "licence"]).sort_index()
    records = counts.rename("images").reset_index().to_dict("records")
    return [TrainingSource(**record) for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, nargs="+", required=True, help="directories with a manifest.csv"
    )
    parser.add_argument("--output", type=Path, default=DEFAULT_DIRECTORIES[LATEST_VERSION])
    options = parser.parse_args()

    rows = add_thumbnails(pd.concat(map(read_manifest, options.data), ignore_index=True))
    images = list(rows["image"])
    examples = list(map(Example, images, rows["label"], strict=True))
    detector = GeneralDetector(Setup(parse_model_spec("general").reference, examples=examples))
    features = detector.extract_file_features(images)

    is_fake, is_training = rows["is_fake"].to_numpy(), rows["is_training"].to_numpy()
    subsets = select_nested_subsets(rows)
    subset_scores = compute_held_out_scores(features, rows, subsets)
    scores = subset_scores[-1]
    slope, offset = fit_platt_scaling(scores[is_training], is_fake[is_training])
    weights = slope * fit_ridge(features[is_training], is_fake[is_training], [], [RIDGE_PENALTY])
    weights[-1] += offset
    rows["p_fake"] = expit(slope * scores + offset)
    originals, thumbnails = rows[~rows["is_thumbnail"]], rows[rows["is_thumbnail"]]
    originals = originals.assign(verdict=compute_held_out_verdicts(originals))

    options.output.mkdir(parents=True, exist_ok=True)
    state = {
        "weights": weights.astype(np.float32),
        "features_version": np.array(detector.features_version),
    }
    save_file(state, options.output / STATE_FILE)
    card = ModelCard(
        settings={"model": f"general:{detector.pinned_reference()}"},
        reference=detector.pinned_reference(),
        weights_digest=detector.checkpoint.revision,
        summary=build_evaluation_summary(originals),
        abstention=fit_thresholds(originals),
        thumbnail_abstention=fit_thresholds(thumbnails),
        training_sources=list_training_sources(originals[originals["is_training"]]),
    )
    card.write(options.output)

    curve = build_learning_curve(rows, subsets, subset_scores).round(3)
    console.print_table(list(curve), curve.itertuples(index=False))
    console.print_result(describe_auc_gain(rows, subset_scores))
    counts = pd.crosstab([originals["label"], originals["source"]], originals["verdict"])
    counts = counts.reset_index()
    console.print_table(list(counts), counts.itertuples(index=False))
    thumbnail_verdicts = compute_held_out_verdicts(thumbnails).rename("thumbnails")
    thumbnail_counts = pd.crosstab(thumbnails["label"], thumbnail_verdicts)
    console.print_result(f"{thumbnail_counts}\n{card.summary.describe()}")


if __name__ == "__main__":
    main()
