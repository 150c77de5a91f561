import numpy as np
import pytest

from fakedet.sweeps.grid import load_grid, parse_axis_values
from fakedet.utils.errors import FakedetError


def test_untidy_sweep_file_gives_the_same_grid_as_plain_settings(tmp_path):
    (tmp_path / "data/train").mkdir(parents=True)
    (tmp_path / "best.yaml").write_text("lime_samples: 64\nseed: 9")
    (tmp_path / "sweep.yaml").write_bytes(
        b"\xef\xbb\xbfShots: 0, 1 ,2 \r\n\r\nModel: clip,siglip\r\nData: data\\train\r\nPrompt:\r\n"
        b"settings: best.yaml\r\nseed: 1\r\n"
    )
    plain_settings = {
        "model": ["clip", "siglip"],
        "shots": [0, 1, 2],
        "data": str(tmp_path / "data/train"),
        "lime_samples": 64,
        "seed": 1,
    }
    configs = load_grid(tmp_path / "sweep.yaml", {}).configs
    assert configs == load_grid(None, plain_settings).configs
    assert [config.model for config in configs] == ["clip"] * 3 + ["siglip"] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: [clip]", "Did you mean 'model'"),
        ("model: [clip, lava]", "Did you mean 'llava'"),
        ("shots: []", "no values"),
    ],
)
def test_invalid_sweep_file_is_rejected(tmp_path, content, message):
    (tmp_path / "invalid.yaml").write_text(content)
    with pytest.raises(FakedetError, match=message):
        load_grid(tmp_path / "invalid.yaml", {})


def test_bundled_sweep_files_are_found_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paper_grid = load_grid("experiments/paper.yaml", {})
    assert len(paper_grid.configs) == 20
    assert paper_grid.expected_test_counts == {"real": 113, "fake": 116}
    quick_grid = load_grid("experiments/quick.yaml", {})
    assert {config.data for config in quick_grid.configs} == {"sample"}


def test_each_model_gets_only_the_prompts_that_suit_it():
    grid = load_grid(None, {"model": "siglip,gemini", "prompt": "structured,expert"})
    names = [grid.format_run_name(config) for config in grid.configs]
    assert [config.prompt for config in grid.configs] == [None, "structured", "expert"]
    assert names[:2] == ["siglip, 0 shots", "gemini, 0 shots, prompt=structured"]


def test_names_pair_with_models_and_long_values_get_short_distinct_labels():
    systems = [f"{'a' * 200} {word} {'z' * 200}" for word in ("one", "two")]
    grid = load_grid(None, {"model": "siglip,gemini", "name": "S,G", "system": systems})
    names = [grid.format_run_name(config) for config in grid.configs]
    assert [name[0] for name in names] == ["S", "G", "G"]
    assert len(set(names)) == 3
    assert max(map(len, names)) < 60


def test_python_collections_and_models_are_values(tmp_path):
    models = [lambda images: [0.1], lambda images: [0.9]]
    settings = {"model": models, "seed": np.arange(2), "split_seed": range(2), "data": tmp_path}
    grid = load_grid(None, settings)
    assert len(grid.configs) == 8
    assert list(grid.objects.models.values()) == models
    assert grid.configs[0].data == str(tmp_path)


@pytest.mark.parametrize("name", ["system", "prefill"])
def test_free_text_is_not_split_at_commas(name):
    assert parse_axis_values(name, "First, the light") == ["First, the light"]


def test_one_at_a_time_changes_one_candidate_setting_and_combines_the_others():
    settings = {"model": "smolvlm,siglip", "shots": "0,2,4", "repeats": "1,5", "seed": "0,1"}
    configs = load_grid(None, settings | {"one_at_a_time": True}).configs
    expected = [("smolvlm", shots, repeats) for shots, repeats in [(0, 1), (0, 5), (2, 1), (4, 1)]]
    expected += [("siglip", shots, 1) for shots in (0, 2, 4)]
    assert sorted((run.model, run.shots, run.repeats, run.seed) for run in configs) == sorted(
        (*values, seed) for values in expected for seed in (0, 1)
    )


def test_run_limit_counts_only_the_runs_of_a_one_at_a_time_sweep():
    settings = {"model": "smolvlm", "shots": range(101), "max_new_tokens": range(1, 101)}
    with pytest.raises(FakedetError, match="10,100 runs"):
        load_grid(None, settings)
    assert len(load_grid(None, settings | {"one_at_a_time": True}).configs) == 200
