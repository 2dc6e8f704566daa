"""The keys of the ranker's input batch, in which every array has one row for each candidate. None is stored."""

# Inputs of `Ranker.call`.
FEATURES = "features"  # [candidate_count, feature_count]
NETWORK_LOGIT = "network_logit"  # the logit of the paper's network
HAS_NETWORK_LOGIT = "has_network_logit"  # 1.0 where the ranker may use that logit, and else 0.0
IN_HISTORY = "in_history"  # whether the item is in the user's history
IN_SESSION = "in_session"  # 1.0 where the user's last session may still be open, and else 0.0

# Further input of `Ranker.predict_log_probabilities`.
CALIBRATION_GROUP = "calibration_group"  # an index below `CALIBRATION_GROUP_COUNT`

# Further inputs of `Ranker.compute_batch_loss`.
QUERY_INDEX = "query_index"  # the candidate's query, numbered from 0 within the batch
SAMPLING_OFFSET = "sampling_offset"  # minus the logarithm of the probability with which the candidate was sampled
IN_NEXT_ORDER = "in_next_order"  # the label of the sigmoid loss: 1.0 or 0.0
SIGMOID_WEIGHT = "sigmoid_weight"  # the candidate's weight in the sigmoid loss
IN_SOFTMAX = "in_softmax"  # 1.0 where the candidate takes part in its query's softmax, and else 0.0
SOFTMAX_WEIGHT = "softmax_weight"  # the weight of a relevant candidate in the softmax loss; 0.0 for the others
