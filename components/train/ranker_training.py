"""The second stage of a training job: the scorers and the ranker."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import chain

import tensorflow as tf
from upath import UPath

from facetrec.components.plugin import Learner
from facetrec.components.train import devices
from facetrec.components.train.job import TrainingJob, get_checkpoint_path
from facetrec.components.train.loop import TrainingLoop
from facetrec.components.train.ranker_learner import RankerLearner
from facetrec.components.train.ranker_weights import load_ranker
from facetrec.models.ranker.examples import RankingExamples
from facetrec.models.ranker.network import Ranker
from facetrec.models.recommender.two_stage import TwoStageRecommender
from facetrec.store.layout import RootLayout
from facetrec.store.results import TrainingHistory

logger = logging.getLogger("facetrec.progress")


def build_recommender(
    job: TrainingJob, learner: Learner, history: TrainingHistory, log_directory: str | None
) -> TwoStageRecommender:
    """Return the learner's trained network with fitted scorers and a ranker, which is trained or reused.

    If the ranker is trained, its epochs are recorded in `history.ranker`.
    """
    settings = learner.settings.ranker
    # The live ranker was refitted with this same reused candidate, on almost the same rows.
    reuse_live_ranker = job.candidate is not None and job.candidate.kept
    source_directory = RootLayout(job.config.root).get_live_version(job.model) if reuse_live_ranker else job.start
    previous_ranker = load_ranker(settings, UPath(source_directory)) if source_directory else None
    # A refit, or a job that reuses a candidate, has a ranker only if its source has one.
    inherits_ranker = job.is_refit or job.skip_training
    if not settings.enabled or (inherits_ranker and previous_ranker is None):
        return learner.build_recommender(None)

    feature_spec = learner.build_feature_spec()
    is_warm_start = previous_ranker is not None and (
        inherits_ranker or previous_ranker.feature_spec.is_similar_to(feature_spec)
    )
    recommender = learner.build_recommender(previous_ranker if is_warm_start else Ranker(settings, feature_spec))
    if job.skip_training or reuse_live_ranker or (job.is_refit and not learner.refits_ranker):
        learner.fit_scorers(recommender)
        return recommender

    logger.info("computing the ranker's candidates and features")
    examples = learner.iterate_ranking_examples(recommender)
    first_batch = next(examples, None)
    if first_batch is None:  # for example, if no rating is high
        return learner.build_recommender(None)
    history.ranker = _train_ranker(job, recommender, chain([first_batch], examples), is_warm_start, log_directory)
    return recommender


def _train_ranker(
    job: TrainingJob,
    recommender: TwoStageRecommender,
    examples: Iterable[RankingExamples],
    is_warm_start: bool,
    log_directory: str | None,
) -> TrainingHistory:
    """Train the recommender's ranker in place. A refit neither validates nor calibrates it."""
    ranker = recommender.ranking_stage.ranker
    settings = ranker.settings
    # A refitted network has been trained on every row, so no example can show how reliable its logits are.
    ranker.network_gate.trainable = not job.is_refit
    learner = RankerLearner(recommender, examples, job.config.seed, validate=not job.is_refit)

    device = devices.select_device(job.config)
    history = TrainingHistory(device=device, warm=is_warm_start, epochs=[])
    epoch_count = max(settings.epochs - 1, 1) if job.is_refit else None
    ranker_log_directory = f"{log_directory}/ranker" if log_directory else None
    with tf.device("CPU") if device == "CPU" else nullcontext():
        loop = TrainingLoop(learner, job.config.seed, tf.distribute.get_strategy(), devices.should_use_xla(job.config))
        if is_warm_start:
            # The weights have almost converged, so training starts with the second epoch's learning rate.
            loop.optimizer.learning_rate.assign(settings.learning_rate * settings.decay)
        loop.run(history, epoch_count, get_checkpoint_path(job, "ranker"), ranker_log_directory, is_chief=True)
    if not job.is_refit:
        learner.calibrate()
    return history
