"""Writes docs/api.md from the docstrings: `python docs/write_api.py`."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import bhmopt as bo
from bhmopt.decisions.block import UncertainBlockData

PAGE = Path(__file__).with_name("api.md")
TOPICS = {
    "learning": "Learning",
    "predictors": "Predictors",
    "decisions": "Decisions",
    "expressions": "In traced functions",
    "control": "Control",
    "scenarios": "Scenarios",
    "solver": "Solver",
    "errors": "Errors",
}
TOPICS |= {"storage": "Predictors", "dynamics": "Control"}
#: The methods and properties that users call. The others serve the rest of the package.
MEMBERS = {
    bo.Predictor: "predict given save with_units",
    bo.Prediction: "interval quantile cdf crps",
    bo.GaussianProcess: "hyperparameters",
    bo.HybridModel: "predict for_run report draws to_arviz shared_discrepancy",
    bo.Network: "update draw with_formulation",
    bo.EquationModel: "solve from_parmest",
    bo.UncertainBlock: "output expectation mean std quantile cvar probability recourse check refine "
    "initialize",
    bo.System: "from_pyomo simulate mismatch",
    bo.HybridSystem: "predict draws report batch save",
    bo.ScenarioTreeMPC: "step reset plan model save restore",
    bo.MomentMatch: "unmatched",
}


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "_", "__")]
    return f"{name}{inspect.Signature(shown)}"


def markdown(item):
    def as_list(found):
        entries = re.sub(r"^([\w*, .]+):", r"- `\1`:", textwrap.dedent(found[2]), flags=re.MULTILINE)
        return f"{found[1]}:\n\n{entries}"

    return re.sub(r"^(Args|Raises):\n((?:    .*\n?)+)", as_list, inspect.getdoc(item), flags=re.MULTILINE)


def fields(kind):
    """A result's fields, each with the `#:` comment above it."""
    found = re.findall(
        r"((?:^    #: .*\n)*)^    ([a-zA-Z]\w*): ", inspect.getsource(kind), flags=re.MULTILINE
    )
    names = {field.name for field in dataclasses.fields(kind)}
    return "\n".join(
        f"- `{name}`: {' '.join(comment.replace('#:', '').split())}".removesuffix(": ")
        for comment, name in found
        if name in names
    )


def entry(name, item):
    constructor = item if inspect.isfunction(item) else vars(item).get("__init__")
    parts = [f"### `{name}`"]
    written_by_hand = constructor and constructor.__code__.co_filename.endswith(".py")
    if written_by_hand:
        parts.append(f"```text\n{textwrap.fill(call(name, constructor), 110, subsequent_indent='    ')}\n```")
    parts.append(markdown(item))
    if dataclasses.is_dataclass(item) and not written_by_hand and item is not bo.Network:
        parts.append(fields(item))
    for label in MEMBERS.get(item, "").split():
        member = getattr(UncertainBlockData if item is bo.UncertainBlock else item, label)
        parts.append(f"**`.{call(label, member) if callable(member) else label}`** {markdown(member)}")
    return "\n\n".join(parts)


def page():
    sections = {title: [] for title in TOPICS.values()}
    for name in bo.__all__:
        item = getattr(bo, name)
        if inspect.ismodule(item):
            own = {
                k: v for k, v in vars(item).items() if inspect.isfunction(v) and v.__module__ == item.__name__
            }
            sections[f"`bo.{name}`"] = [entry(k, v) for k, v in own.items() if not k.startswith("_")]
        else:
            topic = "errors" if item.__module__.endswith("errors") else item.__module__.split(".")[1]
            sections[TOPICS[topic]].append(entry(name, item))
    head = "# API reference\n\nWritten from the docstrings by `python docs/write_api.py`."
    return (
        "\n\n".join([head, *(f"## {title}\n\n" + "\n\n".join(parts) for title, parts in sections.items())])
        + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
