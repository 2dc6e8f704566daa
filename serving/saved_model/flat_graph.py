"""Rewriting a SavedModel's signatures as one graph without function calls.

A session instantiates and optimises each called function separately, once for each signature that reaches it. On a
flat graph a signature's first run is many times faster. Equal nodes are merged too, so the signatures share one
placeholder for each input, and every subgraph that they have in common.
"""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from facetrec.models.base.tf_internals import get_op_def, requires_xla
from facetrec.store.version_files import GRAPH_FILE

INIT_OP_SIGNATURE = "__saved_model_init_op"
INIT_OP_COLLECTION = "saved_model_main_op"
CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall"}
# `tf.function` orders all stateful ops. A signature writes no state, so dependencies on these ops can be dropped.
UNORDERED_OPS = {"ReadVariableOp", "ResourceGather", "LookupTableFindV2", "LookupTableSizeV2", "NoOp", *CALL_OPS}
_DROPPED_ATTRIBUTES = ("_output_shapes", "_class")  # inferred shapes, and colocation with nodes that are renamed


class InlinedCall(NamedTuple):
    outputs: list[str]  # tensor names, in the order of the function's outputs
    side_effects: list[str]  # names of the nodes, such as assertions, that must run even if no output needs them


class CallInliner:
    """Expands calls into `nodes`, and reuses an earlier node wherever its op, inputs and attributes are equal."""

    def __init__(self, functions: Mapping[str, FunctionDef]) -> None:
        self.nodes: list[NodeDef] = []
        self._functions = functions
        self._node_names: dict[bytes, str] = {}  # by the serialised node without its name
        self._inlined_calls: dict[tuple[str, ...], InlinedCall] = {}  # by the function's name and the arguments

    def inline_call(self, function_name: str, arguments: list[str], name_prefix: str) -> InlinedCall:
        """Add the function's body for the tensors named in `arguments`. New nodes' names start with `name_prefix`."""
        call_key = (function_name, *arguments)
        if call_key not in self._inlined_calls:
            self._inlined_calls[call_key] = self._inline_body(self._functions[function_name], arguments, name_prefix)
        return self._inlined_calls[call_key]

    def _inline_body(self, function: FunctionDef, arguments: list[str], name_prefix: str) -> InlinedCall:
        # Both mappings lead from a name inside the function to names in the flat graph.
        tensor_names = dict(zip((argument.name for argument in function.signature.input_arg), arguments, strict=True))
        ordered_nodes: dict[str, list[str]] = {}

        for node in _sort_topologically(function):
            name = f"{name_prefix}/{node.name}"
            inputs = [tensor_names[source] for source in node.input if not source.startswith("^")]
            control_sources = [source[1:] for source in node.input if source.startswith("^")]
            dependencies = [dependency for source in control_sources for dependency in ordered_nodes[source]]
            output_names = list(_iterate_output_names(node))
            if node.op in CALL_OPS and not requires_xla(node):
                outputs, side_effects = self.inline_call(node.attr["f"].func.name, inputs, name)
                ordered_nodes[node.name] = dependencies + side_effects
            elif node.op == "NoOp":
                outputs = []
                ordered_nodes[node.name] = dependencies
            elif node.op == "Identity" and not dependencies:
                outputs = inputs
                ordered_nodes[node.name] = [inputs[0].partition(":")[0]]
            else:
                name = self._add_node(node, name, inputs, dependencies)
                outputs = [f"{name}:{index}" for index in range(len(output_names))]
                ordered_nodes[node.name] = dependencies if node.op in UNORDERED_OPS else [name]
            tensor_names.update(zip(output_names, outputs, strict=True))

        return InlinedCall(
            outputs=[tensor_names[function.ret[output.name]] for output in function.signature.output_arg],
            side_effects=sorted({name for source in function.control_ret.values() for name in ordered_nodes[source]}),
        )

    def _add_node(self, template: NodeDef, name: str, inputs: list[str], dependencies: list[str]) -> str:
        """Add a copy of `template` unless an equal node exists, and return the name of the one to use."""
        control_inputs = [f"^{dependency}" for dependency in sorted(set(dependencies))]
        node = NodeDef()
        node.CopyFrom(template)
        node.ClearField("name")
        node.ClearField("experimental_debug_info")
        node.input[:] = inputs + control_inputs
        for attribute in _DROPPED_ATTRIBUTES:
            if attribute in node.attr:
                del node.attr[attribute]
        existing_name = self._node_names.setdefault(node.SerializeToString(deterministic=True), name)
        if existing_name == name:
            node.name = name
            self.nodes.append(node)
        return existing_name


def read_flat_saved_model(directory: str) -> SavedModel:
    """Parse the graph file of the SavedModel in `directory`, and flatten its signatures."""
    with tf.io.gfile.GFile(f"{directory}/{GRAPH_FILE}", "rb") as stream:
        saved_model = SavedModel.FromString(stream.read())
    flatten_meta_graph(saved_model.meta_graphs[0])
    return saved_model


def flatten_meta_graph(meta_graph: MetaGraphDef) -> None:
    """Flatten, in place, the signatures of a graph that `tf.saved_model.save` wrote. A flat graph is left as it is.

    The object graph is removed, since it refers to the inlined functions. `tf.saved_model.load` then reads the graph
    as a TF1 SavedModel, with the same `signatures`.
    """
    if not meta_graph.HasField("object_graph_def"):
        return
    graph = meta_graph.graph_def
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = {node.name: node for node in graph.node}
    inliner = CallInliner(functions)
    placeholders: dict[str, str] = {}  # the shared placeholder's node name, by input name
    _move_init_op_to_collection(meta_graph)
    for name in sorted(meta_graph.signature_def):
        _flatten_signature(name, meta_graph.signature_def[name], nodes, inliner, placeholders)

    flat_graph = GraphDef(node=[*nodes.values(), *inliner.nodes], versions=graph.versions)
    flat_graph.library.function.extend(_find_called_functions(flat_graph.node, functions))
    graph.CopyFrom(flat_graph)
    meta_graph.ClearField("object_graph_def")


def _move_init_op_to_collection(meta_graph: MetaGraphDef) -> None:
    """Name the op that initialises the lookup tables as TF1 does, since that loader takes every signature for one."""
    init_op_name = meta_graph.signature_def[INIT_OP_SIGNATURE].outputs[INIT_OP_SIGNATURE].name
    meta_graph.collection_def[INIT_OP_COLLECTION].node_list.value[:] = [init_op_name]
    del meta_graph.signature_def[INIT_OP_SIGNATURE]


def _flatten_signature(
    signature_name: str,
    signature: SignatureDef,
    nodes: dict[str, NodeDef],
    inliner: CallInliner,
    placeholders: dict[str, str],
) -> None:
    """Replace the signature's call in `nodes` with the inlined body, and point its inputs and outputs at that."""
    replacements = {}
    for input_name, tensor_info in signature.inputs.items():
        own_placeholder = tensor_info.name.partition(":")[0]
        shared_placeholder = placeholders.setdefault(input_name, own_placeholder)
        if shared_placeholder != own_placeholder:
            del nodes[own_placeholder]
            replacements[own_placeholder] = shared_placeholder
            tensor_info.name = f"{shared_placeholder}:0"

    [call_name] = {tensor_info.name.partition(":")[0] for tensor_info in signature.outputs.values()}
    call = nodes.pop(call_name)
    arguments = [replacements.get(source, source) for source in call.input]
    inlined_call = inliner.inline_call(call.attr["f"].func.name, arguments, signature_name)

    control_inputs = [f"^{name}" for name in inlined_call.side_effects]
    for output_name, tensor_info in sorted(signature.outputs.items()):
        output_index = int(tensor_info.name.partition(":")[2])
        output = NodeDef(name=f"{signature_name}/outputs/{output_name}", op="Identity")
        output.input[:] = [inlined_call.outputs[output_index], *control_inputs]
        output.attr["T"].type = tensor_info.dtype
        inliner.nodes.append(output)
        tensor_info.name = f"{output.name}:0"


def _sort_topologically(function: FunctionDef) -> list[NodeDef]:
    """Return the function's nodes, each after its data and control inputs."""
    nodes = {node.name: node for node in function.node_def}
    sources = {name: [source.lstrip("^").partition(":")[0] for source in node.input] for name, node in nodes.items()}
    return [nodes[name] for name in TopologicalSorter(sources).static_order() if name in nodes]


def _iterate_output_names(node: NodeDef) -> Iterator[str]:
    """Yield the names by which the other nodes of a function refer to the outputs of `node`, in order."""
    for output in get_op_def(node.op).output_arg:
        if output.number_attr:
            tensor_count = node.attr[output.number_attr].i
        elif output.type_list_attr:
            tensor_count = len(node.attr[output.type_list_attr].list.type)
        else:
            tensor_count = 1
        for index in range(tensor_count):
            yield f"{node.name}:{output.name}:{index}"


def _find_called_functions(nodes: Iterable[NodeDef], functions: Mapping[str, FunctionDef]) -> list[FunctionDef]:
    """Return the functions that `nodes` refer to, directly or not: branches, loop bodies, and restore and init code."""
    called_functions: dict[str, FunctionDef] = {}
    pending_nodes = list(nodes)
    while pending_nodes:
        for value in pending_nodes.pop().attr.values():
            for reference in (value.func, *value.list.func):
                if reference.name and reference.name not in called_functions:
                    called_functions[reference.name] = functions[reference.name]
                    pending_nodes.extend(functions[reference.name].node_def)
    return [called_functions[name] for name in sorted(called_functions)]
