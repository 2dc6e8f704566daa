"""Each wrapped private API works on the installed TensorFlow and Keras, and no other module uses one."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tensorflow_transform as tft
import tf_keras as keras

from facetrec.components.train.devices import use_precision_policy
from facetrec.models.base import tf_internals
from facetrec.models.base.optimizer import LazyAdam

REPOSITORY = Path(__file__).parents[3]
SOURCE_DIRECTORIES = ("facetrec", "pipeline", "components", "serving", "models")
PRIVATE_ATTRIBUTE = re.compile(r"_[a-zA-Z]\w*|__internal__")
INTERNAL_MODULE = re.compile(
    r"(tensorflow|tf_keras|keras)\.(python|src)\b|(tensorflow|tf|ml_metadata)\w*(\.\w+)*\._[a-zA-Z]"
)
TENSORFLOW_IMPORT = re.compile(r"(import|from) (tensorflow|tf_keras|tfx|ml_metadata)")
NAMED_TUPLE_ATTRIBUTES = {"_asdict", "_fields", "_make", "_replace"}


def find_defined_names(nodes):
    """Return the names of the functions and instance attributes that the AST `nodes` define for their own use."""
    function_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]
    written_names = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    read_names = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)}
    # An attribute that is written and never read is written for a library.
    return NAMED_TUPLE_ATTRIBUTES | function_names | (written_names & read_names)


def iterate_private_names(nodes, defined_names):
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
            yield from filter(INTERNAL_MODULE.match, paths)
        is_private = isinstance(node, ast.Attribute) and PRIVATE_ATTRIBUTE.fullmatch(node.attr)
        if is_private and (node.attr not in defined_names or ast.unparse(node.value) == "super()"):
            yield node.attr


def find_private_api_uses(sources):
    """Return, by file, the internal modules that it imports and the private attributes that no source defines."""
    nodes_by_file = {path: list(ast.walk(ast.parse(text))) for path, text in sources.items()}
    defined_names = find_defined_names([node for nodes in nodes_by_file.values() for node in nodes])
    uses = {path: set(iterate_private_names(nodes, defined_names)) for path, nodes in nodes_by_file.items()}
    return {path: names for path, names in uses.items() if names}


def test_no_other_module_uses_a_private_api():
    files = [path for directory in SOURCE_DIRECTORIES for path in (REPOSITORY / directory).rglob("*.py")]
    sources = {str(path.relative_to(REPOSITORY)): path.read_text() for path in files}
    # In a module that does not import TensorFlow, private names belong to other libraries.
    uses = {
        path: names for path, names in find_private_api_uses(sources).items() if TENSORFLOW_IMPORT.search(sources[path])
    }
    assert uses.pop("models/base/tf_internals.py")
    assert uses == {"models/base/optimizer.py": {"_resource_apply_dense", "_resource_apply_sparse_duplicate_indices"}}


@pytest.mark.parametrize(
    "line",
    ["import tensorflow.python.ops", "from tfx.utils import _x", "tf.__internal__.f()", "a.b._c()", "self._cast = 1"],
)
def test_private_api_use_is_detected(line):
    assert find_private_api_uses({"new.py": line})


@pytest.mark.parametrize("xla", [False, True])
def test_xla_is_detected_while_tracing_and_in_the_graph(xla):
    function = tf.function(lambda: tf.constant(tf_internals.is_compiled()), autograph=False, jit_compile=xla)
    assert function() == xla
    assert tf_internals.requires_xla(function.get_concrete_function().function_def) == xla


def test_disable_autocast_keeps_float32_inputs_under_mixed_precision():
    input_dtypes = []

    def record_dtype(y_true, y_pred, **_):
        input_dtypes.append(y_true.dtype)
        return y_pred

    with use_precision_policy("mixed_bfloat16"):
        tasks = [tfrs.tasks.Ranking(record_dtype) for _ in range(2)]
    tf_internals.disable_autocast(tasks[1])
    for task in tasks:
        task(tf.ones(2), tf.ones(2))
    assert input_dtypes == [tf.bfloat16, tf.float32]


def test_create_slots_creates_variables_before_the_first_step():
    optimizer = LazyAdam(0.1)
    tf_internals.create_slots(optimizer, [tf.Variable(tf.ones((3, 2)))])
    assert [np.shape(values) for values in optimizer.get_weights()] == [(), (3, 2), (3, 2)]


def test_keras_has_every_hook_that_the_optimizer_overrides():
    hooks = {name for name in vars(LazyAdam) if name.startswith("_resource")}
    assert hooks
    assert hooks <= set(dir(keras.optimizers.legacy.Adam))


def test_map_replica_specs_maps_each_replica():
    def build_distributed_spec(*shape):
        strategy = tf.distribute.MirroredStrategy(["CPU:0"])
        values = strategy.experimental_distribute_values_from_function(lambda _: tf.zeros(shape))
        return tf.type_spec_from_value(values)

    mapped = tf_internals.map_replica_specs(lambda spec: tf.TensorSpec([*spec.shape, 5]), build_distributed_spec(2))
    assert mapped == build_distributed_spec(2, 5)


def test_transform_resources_include_tables_and_assets(shop):
    transform_output = tft.TFTransformOutput(shop.get_artifact("maint_Transform/transform_graph"))
    module = tf.Module()
    module.resources = tf_internals.get_transform_resources(transform_output.transform_features_layer())
    trackables = tf.train.TrackableView(module).descendants()
    for expected_type in (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset):
        assert any(isinstance(trackable, expected_type) for trackable in trackables)


def test_iterate_records_logs_no_warning(tmp_path, caplog):
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        writer.write(b"one")
        writer.write(b"")
    assert list(tf_internals.iterate_records(str(tmp_path / "records"))) == [b"one", b""]
    assert not caplog.records


def test_op_def_names_the_outputs():
    assert [output.name for output in tf_internals.get_op_def("TopKV2").output_arg] == ["values", "indices"]


def test_session_callable_runs_fixed_tensors():
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        inputs = tf.compat.v1.placeholder(tf.float32, [None])
        outputs = 3 * inputs
        call = tf_internals.make_session_callable(session, [inputs.name], [outputs.name])
        assert np.array_equal(call(np.float32([1, 2])), [[3, 6]])
        del call  # it must be released before its session closes
