"""The variants that an experiment compares."""

import pytest

from facetrec import Config
from facetrec.components.experiment.design import Experiment, generate_variants


@pytest.mark.parametrize(("model", "reference_label"), [("maint", "plain recurrent model"), ("mamf", "NCF")])
def test_variants_share_the_paper_split_and_differ_from_the_preset(model, reference_label):
    studies = ["presets", "ablations", "removals", "sweeps"]
    experiment = Experiment(model=model, preset="paper", studies=studies, seeds=1, output="")
    variants = list(generate_variants(experiment, Config(), ["view"]))
    preset_settings = variants[0].settings
    paper_split = type(preset_settings)(preset="paper").split
    assert {"default", reference_label} < {variant.label for variant in variants}
    for variant in variants:
        assert variant.settings.split == paper_split
        assert (variant.settings == preset_settings) == variant.label.startswith("paper")


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_keys_set_in_the_config_apply_to_every_variant(preset):
    config = Config(maint={"preset": preset, "epochs": 7, "dropout": 0.2, "split": {"min_user_rows": 10}})
    config = Config.model_validate_json(config.model_dump_json(exclude_unset=True))  # as the pipeline step receives it
    experiment = Experiment(model="maint", preset="paper", studies=["presets"], seeds=1, output="")
    settings_by_label = {variant.label: variant.settings for variant in generate_variants(experiment, config, [])}
    for settings in settings_by_label.values():
        assert (settings.epochs, settings.dropout, settings.split.min_user_rows) == (7, 0.2, 10)
    assert settings_by_label["default"].tied
    assert not settings_by_label["paper"].tied
