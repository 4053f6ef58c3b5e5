"""Makes quantir's own table: groups the rows, and adds what the converters' signatures lack."""

import ast
import inspect
import re
import textwrap
from dataclasses import replace

from quantir.op_converters.registry import MICROSOFT, all_converters
from quantir.scaffolding.schemas import all_schemas, qualified_name
from quantir.testing.rows import make_row


def _named(standard, microsoft):
    return {("", n) for n in standard.split()} | {(MICROSOFT, n) for n in microsoft.split()}


STATIC = "Written by ONNX Runtime's static quantizer"
DYNAMIC = "Written by ONNX Runtime's dynamic quantizer"
INTEGER = "Other integer operators"
LOW_BIT = "Blockwise and low-bit operators"
DIALECTS = "Other producers' quantized dialects"
STANDARD = "Other standard operators"
CONTRIBUTED = "ONNX Runtime's other operators"
OTHER_DOMAINS = "ONNX's machine learning and preview domains"
QUANTIZED_GROUPS = (STATIC, DYNAMIC, INTEGER, LOW_BIT)
_GROUPS = (*QUANTIZED_GROUPS, DIALECTS, STANDARD, CONTRIBUTED, OTHER_DOMAINS)

_STATIC = _named(
    "QuantizeLinear DequantizeLinear QLinearConv QLinearMatMul",
    """QuantizeLinear DequantizeLinear QGemm QLinearAdd QLinearAveragePool QLinearConcat
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax
    QLinearWhere""",
)
_DYNAMIC = _named(
    "DynamicQuantizeLinear ConvInteger MatMulInteger",
    "DynamicQuantizeLSTM QAttention QEmbedLayerNormalization",
)
_LOW_BIT = re.compile(r"NBits|Bnb4|FpQ4|Float8|BlockQuantized|BFP|QMoE|Packed$|^Pack$|^Unpack$")
_INTEGER = re.compile(r"^Q[A-Z]|[Qq]uantize|Integer|NhwcMaxPool")


def group_of(domain, op_type, standard):
    if (domain, op_type) in _STATIC:
        return STATIC
    if (domain, op_type) in _DYNAMIC:
        return DYNAMIC
    if not standard and domain not in ("", MICROSOFT, "quantir"):
        return DIALECTS
    if domain == "quantir" or _LOW_BIT.search(op_type):
        return LOW_BIT
    if _INTEGER.search(op_type):
        return INTEGER
    if not standard:
        return CONTRIBUTED
    return OTHER_DOMAINS if domain else STANDARD


def _own_converters():
    """Without those of plugins, which differ from one machine to the next."""
    own = {}
    for key, versions in all_converters().items():
        for version, converter in versions.items():
            if converter.built_in:
                own.setdefault(key, {})[version] = converter
    return own


def make_rows(outcomes):
    """`outcomes` has a list for each operator's qualified name."""
    converters = _own_converters()
    keys = {qualified_name(*key): key for key in (*all_schemas(), *converters)}
    if unknown := sorted(outcomes.keys() - keys):
        raise ValueError(f"a test covers '{unknown[0]}', which is no known operator")
    rows = [
        _row(key, converters.get(key, {}), outcomes.get(name, [])) for name, key in keys.items()
    ]
    return sorted(rows, key=lambda row: (_GROUPS.index(row.group), row.operator, row.domain))


def lacking_pairings(rows):
    """The quantized operators that are imported, and lack a case for a pairing of their types."""
    return [
        qualified_name(row.domain, row.operator)
        for row in rows
        if row.group in QUANTIZED_GROUPS and row.versions and len(set(row.pairings)) != 1
    ]


def _row(key, converters, outcomes):
    """An outcome without an oracle or a refusal is no case: it only tells how far a seed gets."""
    counted = make_row(key, converters, [each for each in outcomes if each.oracle or each.refusal])
    reached, limits = make_row(key, converters, outcomes), []
    row = replace(
        counted, integers=reached.integers, lowers=reached.lowers, writers=reached.writers
    )
    if row.versions:
        limits = row.limits + _schema_gaps(all_schemas().get(key, ()), converters, row.versions)
        for _, converter in sorted(converters.items()):
            limits += _fixed_attributes(converter.function)
    group, limits = group_of(*key, row.standard), list(dict.fromkeys(limits))
    return replace(row, group=group, limits=limits, converter=_file_of(converters))


def _file_of(converters):
    if not converters:
        return None
    module = converters[max(converters)].function.__module__
    return f"{module.removeprefix('quantir.').replace('.', '/')}.py"


def _schema_gaps(schemas, converters, versions):
    """What the schemas have and the converters' signatures lack."""
    gaps = {"version": [str(s.version) for s in schemas if s.version not in versions]}
    for schema in schemas:
        if converter := converters.get(schema.version):
            kinds = [p.kind for p in inspect.signature(converter.function).parameters.values()]
            if inspect.Parameter.VAR_POSITIONAL not in kinds:
                taken = len(kinds) - 1 - kinds.count(inspect.Parameter.KEYWORD_ONLY)
                gaps.setdefault("input", []).extend(port.name for port in schema.inputs[taken:])
            gaps.setdefault("attribute", []).extend(
                a.name for a in schema.attributes if a.name not in converter.attribute_types
            )
    return [
        f"no {kind}{'s' * (len(set(names)) > 1)} {', '.join(dict.fromkeys(names))}"
        for kind, names in gaps.items()
        if names
    ]


def _fixed_attributes(function):
    """The attributes for which the converter's `check_choice` allows a single value."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        match node:
            case ast.Call(
                func=ast.Name(id="check_choice"),
                args=[
                    ast.Constant(value=name),
                    _,
                    ast.List(elts=[ast.Constant(value=only)])
                    | ast.Tuple(elts=[ast.Constant(value=only)]),
                ],
            ):
                yield f"only {name}={only}"
