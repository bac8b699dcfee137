"""From a checked model to a Graph whose every node has a function, or to a list of what has not."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto

from rabbet.base.errors import FormatError
from rabbet.graph.builder import MOST_NODES
from rabbet.interop.onnx.errors import Unsupported, listed, locate, refuse_unless
from rabbet.interop.onnx.graphs import Edge, Graph, Node
from rabbet.interop.onnx.operators import TABLE
from rabbet.interop.onnx.operators.table import Kind, Parameter, signature_of
from rabbet.interop.onnx.reader import UNREGISTERED, Checked, key_of
from rabbet.interop.onnx.tensors import DTYPES, dtype_of

_NAMED_PLACES = 3  # of each thing that is missing


class _Bound(NamedTuple):
    """An attribute, and the scope in which it was written."""

    proto: AttributeProto
    scope: "_Scope"


class _Scope(NamedTuple):
    edges: ChainMap[str, Edge | None]
    types: ChainMap[str, TypeProto]
    opsets: Mapping[str, int]
    arguments: Mapping[str, _Bound]  # the attributes of the function that this is the body of
    caller: str  # for labels


class Translation:
    def __init__(self, checked: Checked) -> None:
        self._checked = checked
        self._functions = {key_of(function): function for function in checked.model.functions}
        self._missing: dict[str, list[str]] = {}
        self._count = 0
        self.initializers: list[Edge] = []

    def graph(self) -> Graph:
        model = self._checked.model
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        return self._graph(model.graph, _Scope(ChainMap(), ChainMap(), opsets, {}, ""))

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Note what the block refuses, and go on."""
        try:
            yield
        except Unsupported as error:
            self._missing.setdefault(str(error), []).append(place)
        except FormatError as error:
            locate(error, place)
            raise

    def refuse_missing(self) -> None:
        lines = []
        for what, places in self._missing.items():
            more = len(places) - _NAMED_PLACES
            lines.append(
                f"{what}, at {', '.join(places[:_NAMED_PLACES])}" + f" and {more} more" * (more > 0)
            )
        if lines:
            raise Unsupported(f"Rabbet lacks {listed(lines, len(lines))}".replace(" \n", ":\n", 1))

    def _graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        types = {v.name: v.type for v in (*proto.value_info, *proto.input, *proto.output)}
        scope = outer._replace(edges=outer.edges.new_child(), types=outer.types.new_child(types))
        for tensor in proto.initializer:
            edge = scope.edges[tensor.name] = Edge(tensor.name)
            with self.at(f"the initializer {tensor.name!r}"):
                edge.data = self._checked.array(tensor)
                edge.dtype = edge.data.dtype
                self.initializers.append(edge)
                types[tensor.name] = onnx.helper.make_tensor_type_proto(
                    tensor.data_type, tensor.dims
                )
        for sparse in proto.sparse_initializer:
            scope.edges[sparse.values.name] = Edge(sparse.values.name)
            with self.at(f"the initializer {sparse.values.name!r}"):
                raise Unsupported("sparse tensors")
        # Older files list their weights as inputs too.
        weights = set(scope.edges.maps[0])
        inputs = [self._new(v.name, scope) for v in proto.input if v.name not in weights]
        nodes: list[Node] = []
        for node in proto.node:
            self._node(node, scope, nodes)
        return Graph(inputs, nodes, [self._result(value.name, scope) for value in proto.output])

    def _new(self, name: str, scope: _Scope) -> Edge:
        declared = scope.types.get(name)
        dtype = None if declared is None else DTYPES.get(declared.tensor_type.elem_type)
        edge = scope.edges[name] = Edge(name, None, dtype)
        return edge

    def _result(self, name: str, scope: _Scope) -> Edge:
        if (edge := scope.edges.get(name)) is None:
            raise FormatError(f"nothing gives the output {name!r}")
        return edge

    def _node(self, proto: NodeProto, scope: _Scope, nodes: list[Node]) -> None:
        domain, names = proto.domain, list(proto.output)
        operator = proto.op_type if domain in ("", UNREGISTERED) else f"{domain}.{proto.op_type}"
        which = repr(proto.name) if proto.name else f"for {next(iter(names), '')!r}"
        label = f"the node {which} ({operator}){scope.caller}"
        self._count += 1
        if self._count > MOST_NODES:
            raise FormatError(f"it expands to over {MOST_NODES:,} nodes")
        if absent := [name for name in proto.input if name and name not in scope.edges]:
            raise FormatError(f"{label} reads {absent[0]!r}, which nothing gives before it")
        inputs = [scope.edges[name] if name else None for name in proto.input]
        given = _attributes(proto, scope)
        results: Sequence[Edge | None] = ()
        with self.at(label):
            opset = scope.opsets.get(domain, 0)
            if function := self._functions.get((domain, proto.op_type, proto.overload)):
                results = self._inline(function, proto, given, scope, label, nodes)
            elif operator == "Constant":
                results = [self._constant(names[0], given)]
            elif domain != UNREGISTERED and (found := TABLE.find(operator, opset)):
                outputs = [self._new(name, scope) if name else None for name in names]
                node = Node(operator, opset, label, inputs, outputs, {})
                self._bind(node, found, given, _defaults(proto.op_type, opset, domain))
                results = _passed_on(node) or outputs
                nodes.append(node)
            elif body := _schema_body(proto, given, scope):
                defaults = _defaults(proto.op_type, opset, domain)
                given = {name: _Bound(each, scope) for name, each in defaults.items()} | given
                results = self._inline(body, proto, given, scope, label, nodes)
            else:
                for bound in given.values():  # Its graphs may lack more.
                    if bound.proto.type == AttributeProto.GRAPH:
                        self._value(bound)
                own = f" of opset {scope.opsets.get('')}" * (domain in ("", UNREGISTERED))
                raise Unsupported(f"the operator {operator}{own}")
        for number, name in enumerate(names):
            if name:
                scope.edges[name] = results[number] if results else Edge(name)

    def _inline(
        self,
        function: FunctionProto,
        call: NodeProto,
        given: dict[str, _Bound],
        outer: _Scope,
        label: str,
        nodes: list[Node],
    ) -> list[Edge]:
        if len(call.input) > len(function.input) or any(call.output[len(function.output) :]):
            raise FormatError("it has more inputs or outputs than its function")
        edges: dict[str, Edge | None] = dict.fromkeys(function.input)
        types: dict[str, TypeProto] = {}
        for inner, name in zip(function.input, call.input):
            edges[inner] = outer.edges[name] if name else None
            types |= {inner: outer.types[name]} if name in outer.types else {}
        opsets = {**outer.opsets, **{each.domain: each.version for each in function.opset_import}}
        arguments: dict[str, _Bound] = {}
        scope = _Scope(ChainMap(edges), ChainMap(types), opsets, arguments, f" in {label}")
        bare = scope._replace(arguments={})
        arguments |= {each.name: _Bound(each, bare) for each in function.attribute_proto} | given
        for node in function.node:
            self._node(node, scope, nodes)
        pairs = zip(function.output, call.output)
        return [self._result(inner, scope) if name else Edge(inner) for inner, name in pairs]

    def _constant(self, name: str, given: dict[str, _Bound]) -> Edge:
        if len(given) != 1:
            raise FormatError(f"it needs one value, and has {len(given)}")
        return _literal(name, self._value(*given.values()))

    def _bind(
        self,
        node: Node,
        function: Callable[..., Any],
        given: dict[str, _Bound],
        defaults: Mapping[str, AttributeProto],
    ) -> None:
        """Fit a node's inputs and attributes to its function's parameters."""
        signature, inputs = signature_of(function), node.inputs
        places = {parameter.name: n for n, parameter in enumerate(signature.inputs)}
        inputs += [None] * (len(places) - len(inputs))
        if signature.variadic is None:
            extra = [n for n, edge in enumerate(inputs) if n >= len(places) and edge is not None]
            refuse_unless(not extra, f"input {extra[:1]} of {node.operator}")
            del inputs[len(places) :]
        for name, bound in given.items():
            with self.at(node.label):
                value = self._value(bound)
                if name in signature.attributes and name not in ("outputs", "opset"):
                    node.attributes[name] = _fitted(node, signature.attributes[name], value)
                elif name in places:
                    inputs[places[name]] = _literal(name, value)
                elif name not in defaults or value != self._value(
                    bound._replace(proto=defaults[name])
                ):
                    raise Unsupported(f"the attribute {name} of {node.operator}")
        special = {"outputs": len(node.outputs), "opset": node.opset}
        node.attributes |= {name: special[name] for name in special if name in signature.attributes}

    def _value(self, bound: _Bound) -> Any:
        proto, kind = bound.proto, bound.proto.type
        if kind == AttributeProto.GRAPH:
            return self._graph(proto.g, bound.scope)
        if kind == AttributeProto.TENSOR:
            return self._checked.array(proto.t)
        if kind == AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        if kind == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in proto.strings]
        if kind == AttributeProto.TYPE_PROTO:
            return None  # An empty optional is None, whatever it might have held.
        numbers = AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS
        if kind not in (*numbers, AttributeProto.FLOATS):
            raise Unsupported(f"attributes of the kind {AttributeProto.AttributeType.Name(kind)}")
        return onnx.helper.get_attribute_value(proto)


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, _Bound]:
    given = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            given[attribute.name] = _Bound(attribute, scope)
        elif attribute.ref_attr_name in scope.arguments:
            given[attribute.name] = scope.arguments[attribute.ref_attr_name]
    return given


def _literal(name: str, value: Any) -> Edge:
    data = np.asarray(value)
    refuse_unless(data.dtype.kind not in "USO", "the type STRING")
    if not isinstance(value, np.ndarray):
        data = data.astype(np.float32 if data.dtype.kind == "f" and data.size else np.int64)
    return Edge(name, data, data.dtype)


def _fitted(node: Node, parameter: Parameter, value: Any) -> Any:
    if parameter.choices and value not in parameter.choices:
        raise Unsupported(f"{node.operator} with {parameter.name}={value!r}")
    if parameter.kind is Kind.DTYPE:
        # 0 is UNDEFINED, which some operators take for their default.
        return parameter.default if value == 0 and parameter.default is None else dtype_of(value)
    return value


def _passed_on(node: Node) -> list[Edge | None] | None:
    """The input of a node that does nothing. Exporters leave many, in the midst of layers."""
    x, y = next(iter(node.inputs), None), node.outputs[0]
    if x is None or y is None or any(node.outputs[1:]):
        return None
    idle = node.operator == "Identity"
    if node.operator in ("Cast", "CastLike"):
        idle = x.dtype is not None and y.dtype is not None and x.dtype == y.dtype
    elif node.operator == "Dropout" and node.opset >= 7:
        training = node.inputs[2] if len(node.inputs) > 2 else None
        idle = training is None or (training.data is not None and not training.data.any())
    return [x, *node.outputs[1:]] if idle else None


@functools.lru_cache(1024)
def _defaults(operator: str, opset: int, domain: str) -> Mapping[str, AttributeProto]:
    if not onnx.defs.has(operator, opset, domain):
        return {}
    attributes = onnx.defs.get_schema(operator, opset, domain).attributes
    return {
        name: each.default_value for name, each in attributes.items() if each.default_value.type
    }


def _schema_body(node: NodeProto, given: dict[str, _Bound], scope: _Scope) -> FunctionProto | None:
    """What ONNX defines an operator as, in terms of others."""
    opset = scope.opsets.get(node.domain, 0)
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    body = b""
    if schema.has_function:
        body = schema.get_function_with_opset_version(
            _nearest(schema.function_opset_versions, opset)
        )
    elif schema.has_context_dependent_function and all(n in scope.types for n in node.input if n):
        call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, bound in given.items():
            call.attribute.append(bound.proto)
            call.attribute[-1].name = name
        types = [scope.types.get(name, TypeProto()).SerializeToString() for name in node.input]
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        except (ValueError, RuntimeError, IndexError) as error:
            raise FormatError(f"ONNX cannot expand it: {error}") from None
    function = FunctionProto.FromString(body)
    return function if function.node else None


def _nearest(versions: list[int], opset: int) -> int:
    """An operator may be older than the operators that its first body is written in."""
    return max((version for version in versions if version <= opset), default=min(versions))
