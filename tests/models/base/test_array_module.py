import numpy as np
import tensorflow as tf

from facetrec.models.base.array_module import ArrayModule, gather_rows


def test_traced_gather_is_dense_and_reads_replaced_array():
    module = ArrayModule()
    module.store_arrays(values=np.array([1.0, 2.0]))
    gather = tf.function(lambda indices: gather_rows(module.values, indices), autograph=False)
    traced_gather = gather.get_concrete_function(tf.TensorSpec([None], tf.int32))
    assert "ResourceGather" not in {operation.type for operation in traced_gather.graph.get_operations()}

    module.store_arrays(values=np.array([3.0, 4.0, 5.0]))
    assert traced_gather(tf.constant([2, 0])).numpy().tolist() == [5.0, 3.0]
