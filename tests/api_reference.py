"""Makes docs/api.md from the code: `python -m tests.api_reference`."""

import enum
import functools
import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
MODULES = {
    "sparktrain": "[Training](training.md), [models](models.md), [strategies](strategies.md), "
    "[watching a fit](watching.md) and [collectives](collectives.md).",
    "sparktrain.nn": "[Networks](networks.md).",
    "sparktrain.optim": "[Optimizers and schedules](training.md#optimizers-and-schedules).",
    "sparktrain.metrics": "[Metrics](networks.md#metrics).",
    "sparktrain.triggers": "[Triggers](training.md#triggers).",
    "sparktrain.ml": "[Tables](tables.md), which lists the Params. Each has a getter and a setter.",
    "sparktrain.pyfunc": "[MLflow](watching.md#tensorboard-and-mlflow).",
}
OPENING = """# API reference

These names, the [settings](../conf/local.properties) and the [command line](command-line.md) are
public, and keep working in later releases. All other modules and names are private. A class shown
without arguments is made by sparktrain, or is a base to recognize or to subclass as its page says.
`help(name)` tells more.
"""
NOT_BUILT_BY_USERS = {"CrossTowerOps", "Group", "Handle", "History", "Mirrored", "Model"}
NOT_BUILT_BY_USERS |= {"Summary", "TableEncoder", "Timeline", "TrainingPosition", "Vocabulary"}

# Methods that one part of sparktrain calls on another. They are no promise to users.
INTERNAL = """
    activation_kind add apply_direction best_entry computes_in_float16 cut denominator_weights
    direct_members driver find_direction first_value for_network function_for holding initializer
    inputs_used keep_fitted known later_names make_term margins mark_as_first named_layers on_bound
    on_driver outline_titles plan_steps record_passes replace_member shed_first_value
    shed_first_values slot_count slots_for_weights spare_gradient state table_names takes_booleans
    takes_sparse tied_names trained_columns trained_module has_untrained_columns wrapped find_rows
    label_names row_slots encoding
"""


def signature(function):
    def shown(one):
        default = repr(one.default)
        if isinstance(one.default, enum.Enum):
            default = f"{type(one.default).__name__}.{one.default.name}"
        default = "..." if default.startswith("<") else default.replace("'", '"')
        return one.replace(annotation=one.empty, default=one.empty), default

    parts, starred = [], False
    for one in inspect.signature(function).parameters.values():
        if one.name == "self":
            continue
        if one.kind is one.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred |= one.kind in (one.KEYWORD_ONLY, one.VAR_POSITIONAL)
        bare, default = shown(one)
        parts.append(str(bare) + f"={default}" * (one.default is not one.empty))
    return f"({', '.join(parts)})"


def members(kind, public):
    """Its own methods and properties, and those from bases of ours that have no entry."""
    found = {}
    for base in reversed(kind.__mro__):
        if base in public and base is not kind:
            found = dict.fromkeys((*found, *vars(base)))
        elif base.__module__.startswith("sparktrain"):
            found = dict(vars(base)) | found
    for name, member in sorted(found.items()):
        if name.startswith("_") or name in INTERNAL.split() or re.match("[gs]et[A-Z]|write$", name):
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"`{name}`"
        elif isinstance(member, classmethod) and name == "fit":
            yield f"`{kind.__name__}.{name}{signature(getattr(kind, name))}`"
        elif inspect.isfunction(member):
            yield f"`{name}{signature(member)}`"


def line(name, value, public):
    is_class = inspect.isclass(value)
    plain = is_class and (
        name in NOT_BUILT_BY_USERS or issubclass(value, Exception | int) or name.endswith("Model")
    )
    arguments = ""
    if not plain:
        made_by = value.__init__ if is_class and not issubclass(value, tuple) else value
        arguments = "()" if made_by is object.__init__ else signature(made_by)
    summary = " ".join(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].split())
    listed = ", ".join(members(value, public)) if is_class else ""
    return f"- **`{name}{arguments}`** {summary}".rstrip() + f"\n  Has {listed}." * bool(listed)


def reference():
    modules = {name: importlib.import_module(name) for name in MODULES}
    exported = {
        title: {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        for title, module in modules.items()
    }
    public = [value for names in exported.values() for value in names.values()]
    sections = [OPENING]
    for title, names in exported.items():
        lines = (line(name, value, public) for name, value in names.items() if callable(value))
        sections.append(f"## `{title}`\n\nSee: {MODULES[title]}\n\n" + "\n".join(lines) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference())
