"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path

import jaxspline as js
from jaxspline.likelihoods.objective import Objective

SECTIONS = {
    "Fitters": "smoothing_spline penalized_spline regression_spline interpolating_spline "
    "free_knot_spline additive_model surface_spline grid_spline Quantile Asymmetric Categorical",
    "Results": "Fit AdditiveFit Status",
    "Knots and bases": "uniform_knots quantile_knots knots_from_logits knots_to_logits Basis "
    "BSplineBasis NaturalBasis PeriodicBasis TruncatedPowerBasis TensorBasis",
    "Curves": "Spline PiecewisePolynomial Surface",
    "Tuning": "tune validation_loss Blocks Folds Tuned History",
    "Parts of models": "SplineLayer SplineActivation MonotoneSpline CentredBasis SmoothPrior",
    "Data and files": "Shift pad_curves pad_table in_chunks save load",
    "Plots": "plot.fit plot.basis plot.criterion plot.history plot.batch plot.terms",
    "scikit-learn": "sklearn.SplineRegressor sklearn.SplineTransformer",
}


def signature(function) -> str:
    """Without types, and with functions as defaults by their names."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<.*?function (\w+).*?>+", r"\1", str(inspect.Signature(parameters)))


def markdown(docstring: str) -> str:
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        title, _, items = paragraph.partition(":\n")
        if paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        elif title in ("Args", "Attributes", "Returns", "Raises"):
            items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(items), flags=re.MULTILINE)
            paragraph = f"*{title}*\n\n" + items.replace("\n    ", "\n  ")
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def members(kind: type, described: dict) -> list[str]:
    """Those with a docstring of ours. Any that an earlier class shares are only named."""
    lines, shared = [], {}
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        public = not name.startswith("_") or name == "__call__"
        ours = inspect.isfunction(function) and function.__module__.startswith("jaxspline")
        # The steps of a loss are the fitters' business.
        if not (public and ours) or (hasattr(Objective, name) and issubclass(kind, Objective)):
            continue
        if function in described:
            shared.setdefault(described[function], []).append(f"`{name}`")
            continue
        described[function] = kind.__name__
        call = "" if isinstance(member, property) else signature(function)
        text = textwrap.indent(markdown(inspect.cleandoc(function.__doc__ or "")), "  ").strip()
        lines.append(f"- `{name}{call}`" + f": {text}" * bool(text))
    return lines + [f"- As in `{other}`: {', '.join(names)}." for other, names in shared.items()]


def reference() -> str:
    listed = " ".join(SECTIONS.values()).split()
    assert set(js.__all__) <= set(listed), "a public name has no section"
    parts, described = ["# API reference", "Made from the docstrings by `docs/make_api.py`."], {}
    for section, names in SECTIONS.items():
        parts.append(f"## {section}")
        for name in names.split():
            module, _, own = name.rpartition(".")
            item = getattr(getattr(js, module) if module else js, own)
            parts.append(f"### `{name}`")
            if item is js.Status:
                parts.append("\n".join(f"- `{code.name}`: {code.message}" for code in item))
                continue
            if item not in (js.Fit, js.AdditiveFit, js.Basis, js.Tuned, js.History):
                parts.append(f"`js.{name}{signature(item)}`")
            parts.append(markdown(inspect.cleandoc(item.__doc__)))
            if inspect.isclass(item) and (lines := members(item, described)):
                parts += ["*Members*", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
