"""MAMF's implementation of the model interface that the pipeline steps use."""

from facetrec.components.mamf import evaluation, preprocessing
from facetrec.components.mamf.learner import MamfLearner
from facetrec.components.plugin import Plugin

PLUGIN = Plugin(
    preprocessing_fn="facetrec.components.mamf.preprocessing.preprocessing_fn",
    transform_settings=preprocessing.TRANSFORM_SETTINGS,
    create_learner=MamfLearner,
    tasks=evaluation.TASKS,
    evaluate_models=evaluation.evaluate_models,
    build_report_examples=evaluation.build_report_examples,
    stores_histories=True,
)
