"""MAINT's plug-in for the pipeline."""

from facetrec.components.maint.evaluation import report_examples, sampled_metrics, tasks
from facetrec.components.maint.learner import MaintLearner
from facetrec.components.plugin import Plugin

PLUGIN = Plugin(
    preprocessing_fn="facetrec.components.maint.preprocessing.preprocessing_fn",
    transform_settings=frozenset(),
    create_learner=MaintLearner,
    tasks=tasks.TASKS,
    evaluate_models=tasks.evaluate_models,
    build_report_examples=report_examples.build_report_examples,
    paper_tasks=sampled_metrics.TASKS,
    evaluate_paper_protocol=sampled_metrics.evaluate_models,
)
