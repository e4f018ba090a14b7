"""A mypy plugin: `Model.replace` takes the model's own fields, each of its own type."""

from mypy.nodes import ARG_NAMED_OPT, Var
from mypy.plugin import Plugin
from mypy.types import Instance, get_proper_type

MODEL = "rampgate.spec.base.Model"


def _with_fields(context):
    model = get_proper_type(context.type)
    if not (isinstance(model, Instance) and model.type.has_base(MODEL)):
        return context.default_signature
    fields = {
        name: symbol.node.type
        for base in reversed(model.type.mro)
        if base.has_base(MODEL)
        for name, symbol in base.names.items()
        if isinstance(symbol.node, Var) and symbol.node.type and not symbol.node.is_classvar
    }
    return context.default_signature.copy_modified(
        arg_names=list(fields),
        arg_types=list(fields.values()),
        arg_kinds=[ARG_NAMED_OPT] * len(fields),
    )


class ReplacePlugin(Plugin):
    def get_method_signature_hook(self, fullname):
        ours = fullname.startswith("rampgate.") and fullname.endswith(".replace")
        return _with_fields if ours else None


def plugin(version):
    return ReplacePlugin
