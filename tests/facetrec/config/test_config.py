"""Loading a config, presets, and retired keys."""

import pytest

from facetrec import Config, InputError
from facetrec.config.maint import MaintSettings
from facetrec.config.mamf import MamfSettings


@pytest.mark.parametrize(
    ("retired_values", "current_values"),
    [
        ({"repeat": True, "evidence": True}, {}),
        ({"repeat": False}, {}),
        ({"evidence": False}, {"scorers": {"neighbours": 0}}),
        ({"repeat": False, "evidence": False}, {"ranker": {"enabled": False}}),
        ({"repeat": False, "evidence": False, "ranker": {"enabled": True}}, {}),
        ({"preset": "paper", "evidence": True}, {"preset": "paper", "ranker": {"enabled": True}}),
    ],
)
def test_retired_maint_keys_are_migrated(retired_values, current_values):
    assert MaintSettings(**retired_values).model_dump() == MaintSettings(**current_values).model_dump()


@pytest.mark.parametrize(("shortlist", "expected_candidates"), [(3, 3), (5000, 1000), (None, 100)])
def test_retired_shortlist_becomes_ranker_candidates(shortlist, expected_candidates):
    values = {"shortlist": shortlist}
    assert MamfSettings.model_validate(values).ranker.candidates == expected_candidates
    assert values == {"shortlist": shortlist}


def test_paper_preset_fills_only_omitted_keys_and_leaves_them_unset():
    values = {"preset": "paper", "dropout": 0.4, "split": {"min_user_rows": 7}}
    settings = MaintSettings(**values)
    assert (settings.dropout, settings.split.min_user_rows) == (0.4, 7)
    assert (settings.batch_size, settings.split.min_item_rows) == (512, 10)
    assert settings.model_dump(exclude_unset=True) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("maint: {widht: 8}", "`maint.widht` is not a known key"),
        (
            "reviews: {path: a, scale: [5, 1]}",
            "`reviews.scale`: the lowest rating must come first; received [5.0, 1.0]",
        ),
        ("shop: {variants: {a: {version: 1, trending: true}}}", "received version and trending"),
        ("maint: {shortlist: [", "is not valid YAML"),
    ],
)
def test_error_names_the_invalid_key(tmp_path, text, message):
    config_file = tmp_path / "facetrec.yaml"
    config_file.write_text(text)
    with pytest.raises(InputError) as error:
        Config.load(config_file)
    assert message in str(error.value)
